"""`check`: draws the cases once, and has each backend judged on them."""

import base64
import importlib.util
import textwrap
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

from isolayer.backends import lower, state
from isolayer.backends.registry import find_generated_backend, generated_backends, install_command
from isolayer.conformance.report import Report
from isolayer.spec import Layer, SpecError
from isolayer.spec.tracer import trace

DEFAULT_EXAMPLES = 25


def check(
    spec: Layer,
    backends: Iterable[str] | None = None,
    *,
    seed: int = 0,
    examples: int = DEFAULT_EXAMPLES,
    kernels: str = "auto",
) -> Report:
    """Compares each backend, by default each installed one, with the reference.

    `examples` cases are drawn for each method and mode. The same seed draws the same cases.
    """
    [report] = check_all({type(spec).__name__: spec}, backends, seed, examples, kernels)
    return report


def check_all(
    specs: Mapping[str, Layer],
    backends: Iterable[str] | None,
    seed: int,
    examples: int,
    kernels: str,
    **job_options: Any,
) -> list[Report]:
    """Checks several specs, by name, for the price of starting each framework once."""
    names = _chosen(backends)
    for option, value, least in (("seed", seed, 0), ("examples", examples, 1)):
        if not isinstance(value, Integral) or value < least:
            raise SpecError(
                f"{option}={value!r} is not valid. Give a whole number from {least} up."
            )
    for package in ("hypothesis", "cloudpickle"):
        if importlib.util.find_spec(package) is None:
            raise SpecError(f"checking needs {package}. Run: {install_command('check')}")
    from isolayer.conformance.cases import draw_cases
    from isolayer.conformance.oracle import expect
    from isolayer.conformance.worker import Job, run_in_new_process

    jobs = []
    for spec in specs.values():
        initial = state(lower(spec, "numpy", seed=seed, kernels=kernels))
        expectations = [
            expect(spec, case) for case in draw_cases(trace(spec), initial, examples, seed)
        ]
        jobs.append(Job(spec, expectations, seed, kernels, **job_options))
    with ThreadPoolExecutor(len(names)) as pool:
        results = dict(
            zip(names, pool.map(lambda name: run_in_new_process(name, jobs), names), strict=True)
        )
    options = {"seed": seed, "examples": examples, "kernels": kernels}
    return [
        Report(
            title,
            {name: results[name][index] for name in names},
            {
                name: _script(spec, name, options)
                for name in names
                if any(t.findings for t in results[name][index].values())
            },
        )
        for index, (title, spec) in enumerate(specs.items())
    ]


def _chosen(backends: Iterable[str] | None) -> list[str]:
    if backends is None:
        installed = [backend.name for backend in generated_backends() if backend.is_installed]
        if not installed:
            raise SpecError(
                f"no framework is installed. Run, for example: {install_command('torch')}"
            )
        return installed
    names = list(dict.fromkeys([backends] if isinstance(backends, str) else backends))
    if not names:
        raise SpecError("no backend was named. Leave `backends` out to check each installed one.")
    for name in names:
        find_generated_backend(name).require_installed()
    return names


def _script(spec: Layer, backend: str, options: Mapping[str, Any]) -> str:
    from isolayer.conformance.shipping import dumps

    encoded = "\n".join(textwrap.wrap(base64.b64encode(dumps(spec, [spec])).decode(), 96))
    keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return (
        "import base64\nimport pickle\n\nfrom isolayer.conformance import check\n\n"
        f'spec = pickle.loads(base64.b64decode("""\n{encoded}\n"""))\n'
        f"report = check(spec, [{backend!r}], {keywords})\n"
        "print(report)\nraise SystemExit(0 if report.ok else 1)\n"
    )
