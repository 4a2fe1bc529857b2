"""The stand-alone Python script that reproduces a failure."""

import base64
from collections.abc import Mapping

import numpy as np

from isolayer.backends.codegen.syntax import literal
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.workers.ports import Port
from isolayer.spec import Layer

_MOST_ENTRIES_SHOWN = 256


def script(
    spec: Layer,
    backends: Mapping[str, Port | None],
    case: Case | None,
    options: Mapping[str, object],
    domains: Mapping[str, Domain],
) -> str:
    """A failure with no case is one of all drawn cases, which `domains` narrowed."""
    from isolayer.conformance.workers.pickler import dumps  # cloudpickle is an extra

    large: list[object] = []

    def value(x: object) -> str:
        if not isinstance(x, np.ndarray):
            return f'float("{x}")' if isinstance(x, float) and not np.isfinite(x) else repr(x)
        if not 0 < x.size <= _MOST_ENTRIES_SHOWN or not np.isfinite(x).all():
            large.append(x)
            return f"others[{len(large) - 1}]"
        # The shortest digits that give the same float32.
        numbers = x.astype(str).astype(float) if x.dtype == np.float32 else x
        is_plain = x.dtype.name in ("bool", "int64") or (x.dtype == np.float32 and x.ndim)
        if is_plain or x.dtype.kind not in "iuf":
            return repr(numbers.tolist())
        return f"np.array({numbers.tolist()!r}, {literal(x.dtype.name)})"

    def entries(arrays: Mapping[str, object]) -> str:
        lines = "".join(f"\n        {literal(name)}: {value(x)}," for name, x in arrays.items())
        return f"{{{lines}\n    }}" if lines else "{}"

    keywords = [f"{name}={literal(given)}" for name, given in options.items()]
    ports = {backend: port for backend, port in backends.items() if port}
    if ports:
        keywords.append("against=ports")
    lines = []
    if case:
        keywords += ["examples=0", "cases=[case]"]
        plain = (
            f"{name}={literal(getattr(case, name))}"
            for name in ("method", "training", "layout", "seed", "loss_scale")
        )
        parts = entries(case.arguments), f"fields={entries(case.fields)}", *plain
        lines += ["case = Case(", *(f"    {part}," for part in parts), ")"]
    elif domains:
        keywords += [f"domains=others[{len(large)}]"]
        large.append(dict(domains))
    shipped = dumps((spec, ports, large), spec, *(port.make for port in ports.values()))
    return "\n".join(
        [
            "import base64\nimport pickle\n",
            *(["import numpy as np\n"] if "np.array(" in "".join(lines) else []),
            "from isolayer.conformance import Case, check\n",
            "# A copy from when it failed. To try a fix, import your own spec and ports instead.",
            'spec, ports, others = pickle.loads(base64.b64decode("""',
            base64.encodebytes(shipped).decode().rstrip(),
            '"""))',
            *lines,
            f"report = check(spec, [{', '.join(map(literal, backends))}], {', '.join(keywords)})",
            "print(report)\nraise SystemExit(1 if report.failures else 0)\n",
        ]
    )
