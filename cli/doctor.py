"""`isolayer doctor`: what is installed, and whether each kernel works through each framework."""

import platform
import re
import sys
from collections import defaultdict
from importlib import metadata

from rich import box
from rich.console import Console
from rich.table import Table

from isolayer.backends.jax.releases import known_fault
from isolayer.backends.registry import generated_backends, install_command
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.checks.experiments import UnavailableError
from isolayer.conformance.reports.report import Report
from isolayer.conformance.reports.results import FAILED, PASSED
from isolayer.conformance.runner import run
from isolayer.conformance.settings import settings_of
from isolayer.conformance.workers.process import Workers
from isolayer.kernels.machinery.machine import Cuda, driver_release
from isolayer.layers import MaskedDense, SparseLinear
from isolayer.spec import Layer, init, ops

_EXTRAS = {"numba": "cpu", "triton": "triton", "hypothesis": "check"}
USES: dict[str, Layer] = {
    "edge_softmax": as_layer(
        lambda a, i, j: ops.segment_softmax(
            ops.leaky_relu(ops.take(a, i, 0, 0) + ops.take(a, j, 0, 0)), j, 3
        ),
        "3 2",
        "int[9]",
        "int[9]",
    ),
    "gather_sum": as_layer(
        lambda x, w, i: ops.segment_sum(ops.take(x, i[0], 0, 0) * w, i[1], 3),
        "3 5",
        "9 1",
        "int[2 9]",
    ),
    "grouped_matmul": as_layer(ops.grouped_matmul, "9 3", "4 3 5", "int[9]"),
    "keep_top_k": as_layer(lambda x: ops.keep_top_k(x, 3), "5 9"),
    "linear_cross_entropy": as_layer(ops.linear_cross_entropy, "9 3", "3 5", "int[9]"),
    "linear_recurrence": as_layer(lambda a, b: ops.linear_recurrence(a, b, 0), "9 3", "9 3"),
    "masked_product": MaskedDense(5, 3, init.bernoulli(0.5), "relu"),
    "nearest_indices": as_layer(lambda x: ops.nearest(x, 2), "9 3"),
    "segment_softmax": as_layer(lambda x, i: ops.segment_softmax(x, i, 3), "9 2", "int[9]"),
    "sparse_matmul": SparseLinear(5, 3, 9),
    "spline": as_layer(lambda x, a, b: ops.spline(x, a, b, a[:, 1:], 3), "9", "9 8", "9 8"),
    "top_k_product": as_layer(lambda x, w: ops.keep_top_k(x, 2) @ w, "3 32", "32 5"),
}


def _version(package: str, extra: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed: {install_command(extra)}" if extra else "unknown"


def examine() -> bool:
    """Whether nothing that is installed has failed, or is known to be faulty."""
    console, backends = Console(markup=False, highlight=False), generated_backends()
    versions = Table("package", "version", box=box.SIMPLE_HEAD)
    versions.add_row("Python", f"{platform.python_version()} on {sys.platform}")
    for package, extra in {"isolayer": "", "numpy": "", **_EXTRAS}.items():
        versions.add_row(package, _version(package, extra))
    for backend in backends:
        if not backend.is_installed:
            versions.add_row(backend.name, f"not installed: {install_command(backend.name)}")
    if driver := driver_release():
        versions.add_row("NVIDIA's driver", "runs CUDA {}.{}".format(*driver))
    console.print(versions)
    faults = [fault for fault in (known_fault(), _mixed_cuda_libraries()) if fault]
    for fault in faults:
        console.print(fault, style="red", soft_wrap=True)
    works = _try_kernels(console) if any(backend.is_installed for backend in backends) else True
    return works and not faults


def _cuda_libraries() -> dict[str, set[int]]:
    """By NVIDIA's library, the releases of CUDA that pip has installed it for."""
    found = defaultdict(set)
    for package in metadata.distributions():
        if named := re.fullmatch(r"nvidia[-_](.+)[-_]cu(\d+)", package.name or ""):
            found[named[1]].add(int(named[2]))
    return found


def _mixed_cuda_libraries() -> str | None:
    """Those that name their CUDA, such as cuDNN, put files of the same names in one folder."""
    twice = sorted(name for name, releases in _cuda_libraries().items() if len(releases) > 1)
    if not twice:
        return None
    return (
        f"NVIDIA's libraries are installed for two releases of CUDA ({', '.join(twice)}), and "
        "overwrite each other. tensorflow[and-cuda] brings CUDA 12's, and jax[cuda13] and PyTorch "
        "bring 13's. Make a new environment for each, or one with only CUDA 12 builds."
    )


def _unseen_gpu(backend: str, driver: Cuda) -> str:
    return (
        "{} sees no GPU, though NVIDIA's driver is here and runs CUDA {}.{}. Install its build for "
        "that CUDA or an older one; or, if the driver is too old for its build, upgrade the driver."
    ).format(backend, *driver)


def _try_kernels(console: Console) -> bool:
    settings = settings_of(checks=["kernels"], examples=1, shrinks=False)
    with Workers() as workers, console.status("Trying each kernel"):
        reports = {name: run(name, spec, settings, workers) for name, spec in USES.items()}
        summaries = {backend: _summary(workers, backend) for backend in settings.backends}
    table = Table("", *settings.backends, box=box.SIMPLE_HEAD)
    for title, cells in zip(
        ("version", "devices"), zip(*summaries.values(), strict=True), strict=True
    ):
        table.add_row(title, *cells)
    for name, report in reports.items():
        table.add_row(name, *(_verdict(report, backend) for backend in settings.backends))
    console.print(table)
    for backend, (_, devices) in summaries.items():
        if devices == "CPU" and (driver := driver_release()):
            console.print(_unseen_gpu(backend, driver), style="yellow", soft_wrap=True)
    for report in reports.values():
        if not report.ok:
            console.print(report)
    return all(report.ok for report in reports.values())


def _summary(workers: Workers, backend: str) -> tuple[str, str]:
    try:
        framework = workers[backend].open()
    except UnavailableError:
        return "did not start", ""
    return framework.version, ", ".join(["CPU", *framework.gpus])


def _verdict(report: Report, backend: str) -> str:
    [result] = [result for result in report.results if result.backend == backend]
    word = {PASSED: "ok", FAILED: "FAILED"}.get(result.status, result.status)
    return "\n".join([word, *result.notes]) if report.ok else word
