"""`isolayer check`: reads its options, shows progress, and writes the reports."""

import argparse
import ast
import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn, TimeRemainingColumn

from isolayer.cli.report_files import require_writable, write
from isolayer.cli.spec_files import chosen_specs, load_specs, module_stem, run_file
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.variations import static_paths
from isolayer.conformance.reports.page import as_html
from isolayer.conformance.reports.report import Report, as_json
from isolayer.conformance.reports.results import NOT_APPLICABLE, NOT_RUN
from isolayer.conformance.runner import run
from isolayer.conformance.settings import Settings, settings_of
from isolayer.conformance.workers.executor import TIMEOUT
from isolayer.conformance.workers.process import Workers
from isolayer.spec import Layer, SpecError

_Value = TypeVar("_Value")


def check_file(options: argparse.Namespace) -> list[Report]:
    specs = chosen_specs(load_specs(options.file), options.layer)
    if options.against and len(specs) > 1:
        raise SpecError(f"a port is of one spec. Name it with --layer: {', '.join(specs)}.")
    for flag in ("against", "domain", "vary"):
        names = [text.partition("=")[0] for text in getattr(options, flag) or ()]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise SpecError(f"--{flag} names {repeated[0]} twice. Give one for each.")
    settings = settings_of(
        options.backend,
        against=dict(map(_port, options.against or ())),
        checks=options.check and [name for text in options.check for name in text.split(",")],
        seed=options.seed,
        examples=options.examples,
        kernels=options.kernels,
        compute=options.compute,
        deep=options.deep,
        domains=dict(map(_domain, options.domain or ())),
        vary=dict(map(_variation, options.vary or ())),
        timeout=TIMEOUT if options.timeout is None else options.timeout,
    )
    for path in filter(None, (options.json, options.html)):
        require_writable(path)
    if options.scripts and options.scripts.is_file():
        raise SpecError(f"--scripts {options.scripts} is a file. Name a folder.")
    console, reports = Console(), []
    with Workers() as workers:
        for name, own in _for_each(specs, settings).items():
            reports.append(_with_progress(name, specs[name], own, workers))
            console.print(reports[-1], "")
    console.print(_conclusion(reports))
    for path, export in ((options.json, as_json), (options.html, as_html)):
        if path:
            write(path, export(reports))
    for report in reports if options.scripts else ():
        for number, failure in enumerate(report.failures, 1):
            stem = module_stem(Path(f"{report.name}_{number}_{failure.check}_{failure.backend}"))
            write(options.scripts / f"{stem}.py", failure.script)
    return reports


def _for_each(specs: Mapping[str, Layer], settings: Settings) -> dict[str, Settings]:
    from isolayer.conformance.cases.generator import domain_names  # Hypothesis is an extra

    domains = _shared_out(settings.domains, specs, lambda spec: domain_names(TracedSpec(spec)))
    vary = _shared_out(settings.vary, specs, static_paths)
    return {
        name: dataclasses.replace(settings, domains=domains[name], vary=vary[name])
        for name in specs
    }


def _shared_out(
    given: Mapping[str, _Value], specs: Mapping[str, Layer], keys_of: Callable[[Layer], list[str]]
) -> dict[str, dict[str, _Value]]:
    """Gives each spec the entries whose key it has. All get an unknown key, and refuse it."""
    known = {name: keys_of(spec) if given else [] for name, spec in specs.items()}
    used = {key for keys in known.values() for key in keys}
    return {
        name: {key: value for key, value in given.items() if key in own or key not in used}
        for name, own in known.items()
    }


def _port(text: str) -> tuple[str, object]:
    backend, _, place = text.partition("=")
    file, _, name = place.rpartition(":")
    if not (file and name.isidentifier()):
        raise SpecError(f"--against {text} is not valid. Write, for example, torch=ports.py:make.")
    members = vars(run_file(Path(file), f"{backend}_port"))
    if name not in members:
        raise SpecError(
            f"{file} has no {name!r}. Name a function that builds the model, or a Port."
        )
    return backend, members[name]


def _domain(text: str) -> tuple[str, tuple[float, float]]:
    name, _, bounds = text.partition("=")
    try:
        low, high = bounds.split(":")
        return name, (float(low or "-inf"), float(high or "inf"))
    except ValueError:
        raise SpecError(
            f"--domain {text} is not valid. Write, for example, x=0:1 or x=0:"
        ) from None


def _variation(text: str) -> tuple[str, list[object]]:
    """Python's literals, in which a bare word is a string."""
    path, _, values = text.partition("=")
    try:
        items = ast.parse(f"[{values}]", mode="eval").body.elts  # type: ignore[attr-defined]
        return path, [x.id if isinstance(x, ast.Name) else ast.literal_eval(x) for x in items]
    except (SyntaxError, ValueError, TypeError, AttributeError):
        raise SpecError(
            f"--vary {text} is not valid. Write, for example, n=1,7 or activation=relu,tanh."
        ) from None


def _with_progress(name: str, spec: Layer, settings: Settings, workers: Workers) -> Report:
    columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
    console = Console(stderr=True)
    bars = Progress(
        *columns,
        TimeRemainingColumn(),
        "left",
        console=console,
        speed_estimate_period=math.inf,  # one step may take longer than the usual 30 s
        transient=True,
        disable=not console.is_terminal,
    )
    with bars, contextlib.redirect_stdout(sys.stderr):
        tasks = {b: bars.add_task(f"{name} on {b}", total=1) for b in settings.backends}
        return run(name, spec, settings, workers, lambda b, share: bars.advance(tasks[b], share))


def _conclusion(reports: Sequence[Report]) -> str:
    if any(report.failures for report in reports):
        return "[bold red]There are disagreements with the reference."
    if not all(report.ok for report in reports):
        return "[bold yellow]Some checks could not run, or judged too few cases."
    if all(result.status == NOT_APPLICABLE for report in reports for result in report.results):
        return "[bold yellow]None of the chosen checks applies, so nothing was compared."
    lacks = any(result.status == NOT_RUN for report in reports for result in report.results)
    rest = " Some checks need a package that is not installed." if lacks else ""
    return f"[bold green]Every backend agrees with the reference.[/][yellow]{rest}"
