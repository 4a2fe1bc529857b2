"""Reads the options of `isolayer bench`, shows progress, and writes the reports."""

import argparse
import contextlib
import math
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.setup import KERNEL_MODES, compute_name, float_name, one_of
from isolayer.cli.bench.reports import as_json, print_tables
from isolayer.cli.bench.rows import Framework, Row, Settings
from isolayer.cli.bench.worker import timed
from isolayer.cli.bench.workloads import workloads_of
from isolayer.cli.report_files import require_writable, write
from isolayer.cli.spec_files import chosen_specs, load_specs
from isolayer.conformance.cases.realistic_shapes import Given
from isolayer.conformance.settings import chosen_backends
from isolayer.spec import SpecError


def bench_file(options: argparse.Namespace) -> bool:
    """Gives whether every row was timed."""
    kernels = one_of("kernels", options.kernels, KERNEL_MODES)
    dtype, compute = float_name(options.dtype), compute_name(options.compute)
    settings = Settings(options.file, dtype, kernels, options.seconds, compute)
    if not 0 <= settings.seconds < math.inf:
        raise SpecError(f"--seconds {settings.seconds} is not valid. Give a number from 0 up.")
    for name in (name for name in options.backend or () if find_backend(name).is_wrapper):
        raise SpecError(f"{name!r} only wraps a framework's model. Time that framework instead.")
    backends, sizes = chosen_backends(options.backend, {}), _sizes(options.size or ())
    if options.json:
        require_writable(options.json)
    with contextlib.redirect_stdout(sys.stderr):  # what the spec prints is no part of the report
        specs = chosen_specs(load_specs(options.file), options.layer)
        workloads = [*workloads_of(specs, options.method or (), sizes)]
    planned = [
        Row(workload, backend, execution, backward)
        for backend in backends
        for workload in workloads
        for execution in [x for x in ("eager", "compiled") if getattr(options, x)] or ["usual"]
        for backward in (False, True)[: 1 + workload.has_gradients]
    ]
    rows, frameworks, console = list[Row](), dict[str, Framework](), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=len(planned))
        for backend in backends:  # one at a time, or they would slow each other
            bar.update(task, description=f"Timing on {backend}")
            for reply in timed([row for row in planned if row.backend == backend], settings):
                if isinstance(reply, Framework):
                    frameworks[backend] = reply
                else:
                    rows.append(reply)
                    bar.advance(task)
    print_tables(rows, frameworks, settings)
    if options.json:
        write(options.json, as_json(rows, frameworks, settings))
    return not any(row.error for row in rows)


def _sizes(texts: Sequence[str]) -> Given:
    sizes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        name, equals, numbers = text.partition("=")
        axes = numbers.split(",") if numbers else []
        is_whole = all(x.strip().isdecimal() and int(x) for x in axes)
        if not (equals and is_whole and (name == "..." or len(axes) == 1)):
            raise SpecError(
                f"--size {text} is not valid. Give whole numbers from 1 up, as in time=128, "
                "...=4096 or ...=32,128."
            )
        if name in sizes:
            raise SpecError(f"--size names {name} twice. Give one for each.")
        sizes[name] = tuple(map(int, axes))
    return sizes
