"""`Settings`: the options of `check`, validated and with their defaults filled in."""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from isolayer.backends.lowering import model_maker
from isolayer.backends.registry import find_native_backend, generated_backends, install_command
from isolayer.backends.runtime.setup import KERNEL_MODES, compute_name
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.workers.executor import TIMEOUT, Maker
from isolayer.conformance.workers.ports import Port, as_port
from isolayer.spec import SpecError

EXAMPLES, DEEP_EXAMPLES = 25, 100
_FOREVER = 1e6  # seconds; neither the timer nor a failure's script takes infinity


@dataclass(frozen=True)
class Settings:
    backends: Sequence[str]
    ports: Mapping[str, Port] = field(default_factory=dict)
    checks: Sequence[str] = tuple(CHECKS)
    seed: int = 0
    examples: int = EXAMPLES
    kernels: str = "auto"
    deep: bool = False
    domains: Mapping[str, Domain] = field(default_factory=dict)
    cases: Sequence[Case] = ()
    vary: Mapping[str, Sequence[object]] = field(default_factory=dict)
    timeout: float = TIMEOUT
    scales: bool = True  # the number of examples may fall with the cost of a case
    enlarges: bool = True  # large sizes are tried
    maker: Maker = model_maker
    shrinks: bool = True
    has_chance: bool = True  # or each draw has one outcome, which an imported original can follow
    compute: str | None = None


def settings_of(
    backends: Iterable[str] | None = None,
    *,
    against: Mapping[str, object] | None = None,
    checks: Iterable[str] | None = None,
    examples: int | None = None,
    domains: Mapping[str, Domain] | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    **others: Any,
) -> Settings:
    """Takes the keywords of `check`, and any other field of `Settings`."""
    for option, mapping in (("against", against), ("domains", domains), ("vary", vary)):
        if not isinstance(mapping, Mapping | None):
            raise SpecError(f"{option}= got a {type(mapping).__name__}. Give a dict, by name.")
    given = Settings([], scales=examples is None, **others)
    seed, timeout, kernels = given.seed, given.timeout, given.kernels
    ports = {name: as_port(port) for name, port in (against or {}).items()}
    cases = [given.cases] if isinstance(given.cases, Case) else list(given.cases)
    if examples is None:
        examples = DEEP_EXAMPLES if given.deep else EXAMPLES
    for option, value, least in (("seed", seed, 0), ("examples", examples, 0 if cases else 1)):
        if not isinstance(value, Integral) or value < least:
            raise SpecError(
                f"{option}={value!r} is not valid. Give a whole number from {least} up."
            )
    if not (isinstance(timeout, Real) and timeout > 0):
        raise SpecError(f"timeout={timeout!r} is not valid. Give a number of seconds above 0.")
    if kernels not in KERNEL_MODES:
        raise SpecError(f"kernels={kernels!r} is unknown. Use one of: {', '.join(KERNEL_MODES)}.")
    chosen = listed(CHECKS if checks is None else checks)
    if not chosen or not set(chosen) <= set(CHECKS):
        raise SpecError(f"checks={chosen!r} is not valid. Choose among: {', '.join(CHECKS)}.")
    names = chosen_backends(backends, ports)
    for package in ("hypothesis", "cloudpickle", "threadpoolctl"):
        if importlib.util.find_spec(package) is None:
            raise SpecError(f"checking needs {package}. Run: {install_command('check')}")
    for name, values in (vary or {}).items():
        if not isinstance(values, list | tuple | range) or not values:
            raise SpecError(f"vary= gives {name} {values!r}. Give a list of its values.")
    return replace(
        given,
        backends=names,
        ports=ports,
        checks=[check for check in CHECKS if check in chosen],
        seed=int(seed),
        compute=compute_name(given.compute),
        examples=int(examples),
        deep=bool(given.deep),
        domains=dict(domains or {}),
        cases=cases,
        vary={name: list(values) for name, values in (vary or {}).items()},
        timeout=min(float(timeout), _FOREVER),
    )


def listed(names: str | Iterable[str]) -> list[str]:
    """One name or several, as a list with no repeats."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [names]
    return list(dict.fromkeys(names))


def chosen_backends(backends: Iterable[str] | None, ports: Mapping[str, Port]) -> list[str]:
    if backends is None and not ports:
        backends = [backend.name for backend in generated_backends() if backend.is_installed]
        if not backends:
            raise SpecError(
                f"no framework is installed. Run, for example: {install_command('torch')}"
            )
    names = listed([*listed(backends or ()), *ports])
    if not names:
        raise SpecError("no backend was named. Leave `backends` out to check each installed one.")
    for name in names:
        find_native_backend(name).require_installed()
    return names
