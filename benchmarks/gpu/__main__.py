"""Tests and times isolayer on a GPU, from this checkout and with nothing installed.

Each part writes a log as it goes. It exits 1 if a part fails or runs out of time.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FRAMEWORKS = ("torch", "jax", "tensorflow")
_SECONDS, _SECONDS_TO_STOP = 570, 5
_MOST_PROCESSES = 16
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_ALWAYS_NEEDED = ("numpy", "ml_dtypes", "safetensors", "rich", "triton")
_FOR_TESTS = ("pytest", "hypothesis", "cloudpickle", "threadpoolctl")
_NAMING_GPUS = """
import sys
from isolayer.conformance.workers.drivers import find_driver
print(*find_driver(sys.argv[1]).prepare()[:1])
"""


class Part(NamedTuple):
    share: int  # of the time; what a part leaves goes to those after it
    tests: Sequence[str] = ()
    module: Sequence[str] = ()  # to run, with its arguments, in place of tests
    has_workers: bool = False  # each process of its tests starts one more for each framework


PARTS = {
    "kernels": Part(4, ["tests/gpu/test_kernels.py"]),
    "modes": Part(3, ["tests/gpu/test_modes.py"]),
    "timing": Part(3, module=["benchmarks.kernels", "--gpu", "--quick"]),
    "sweep": Part(2, module=["benchmarks.gpu.sweep", "--processes={processes}"]),
    "ops": Part(
        3,
        [
            "tests/gpu/test_ops.py",
            "tests/spec/ops/test_edge_cases.py",
            "tests/spec/ops/test_records.py::test_every_backend_agrees_with_the_reference",
        ],
        has_workers=True,
    ),
    "conformance": Part(6, ["tests/gpu/test_catalogue.py"], has_workers=True),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, and no time limit")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "reports/gpu", metavar="DIR", help="for the logs"
    )
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="for all the parts")
    parser.add_argument(
        "--processes",
        type=int,
        default=min(len(os.sched_getaffinity(0)), _MOST_PROCESSES),
        help="that share the card; each may take 3 GB of it (default: one for each core)",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part. Choose among: {', '.join(PARTS)}.")
    options.parts = [name for name in PARTS if name in (options.parts or PARTS)]
    options.output = options.output.resolve()
    return options


@contextlib.contextmanager
def _importable_checkout() -> Iterator[None]:
    """The folders of the checkout are the parts of the package, so links make it one."""
    with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
        (package := Path(folder, "isolayer")).mkdir()
        for source in [*ROOT.glob("*/"), *ROOT.glob("api/*.py")]:
            (package / source.name).symlink_to(source)
        paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
        os.environ.update(_SHARING, PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1")
        os.environ.update(
            TF_CPP_MIN_LOG_LEVEL="3", COLUMNS="170", TORCHINDUCTOR_COMPILE_THREADS="1"
        )
        yield


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _gpu_of(framework: str) -> str:
    """Its name, or "" if the framework sees none."""
    command = [sys.executable, "-P", "-c", _NAMING_GPUS, framework]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{framework} did not start:\n{done.stderr}")
    return done.stdout.strip()


def _version(package: str) -> str:
    [distribution, *_] = metadata.packages_distributions()[package]
    return metadata.version(distribution)


def _command(part: Part, frameworks: Sequence[str], options: argparse.Namespace) -> list[str]:
    if part.module:
        flags = ["--output", str(options.output), *(f"--backend={name}" for name in frameworks)]
        flags += ["--rehearse"] if options.rehearse else []
        module = [word.format(processes=options.processes) for word in part.module]
        return [sys.executable, "-m", *module, *flags]
    # An installed isolayer would register its plugin a second time.
    flags = ["-p", "no:isolayer", "-p", "isolayer.conformance.plugin", "-p", "no:cacheprovider"]
    flags += [
        "-v",
        "-rfEsP",
        "--durations=10",
        "--tb=short",
        "--show-capture=stdout",
        "-m",
        "not slow",
    ]
    flags.append("--gpu=rehearsal" if options.rehearse else "--gpu=real")
    if _is_installed("xdist"):
        each = len(frameworks) if part.has_workers else 1
        flags.append(f"--numprocesses={max(options.processes // each, 1)}")
    return [sys.executable, "-m", "pytest", *part.tests, *flags]


def _run(command: Sequence[str], log: Path, heading: str, seconds: float | None) -> str:
    """The verdict, which also ends the log."""
    started = time.monotonic()
    log.write_text(f"{heading}\n\n")
    with (
        log.open("a") as file,
        subprocess.Popen(
            command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        ) as process,
    ):
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "RAN OUT OF TIME"
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        print(f"\n{verdict} in {time.monotonic() - started:.0f} s", file=file)
    return verdict


def _frameworks_and_card(is_rehearsal: bool) -> tuple[list[str], str]:
    installed = [*filter(_is_installed, FRAMEWORKS)]
    if not installed:
        sys.exit(
            f"{sys.executable} has none of {', '.join(FRAMEWORKS)}. Name another with PYTHON=."
        )
    if is_rehearsal:
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
        return installed, "A rehearsal, with no GPU"
    with ThreadPoolExecutor() as pool:
        gpus = dict(zip(installed, pool.map(_gpu_of, installed), strict=True))
    if not any(gpus.values()):
        sys.exit(
            f"No GPU is seen by {' or '.join(installed)}. Install a CUDA build that the driver can "
            "run; or add --rehearse, as in `make gpu GPU=--rehearse`, to take the steps on the CPU."
        )
    for name in (name for name in installed if not gpus[name]):
        print(f"{name} sees no GPU, and is left out.")
    return [name for name in installed if gpus[name]], max(gpus.values())


def main() -> int:
    started, options = time.monotonic(), _options()
    needed = _ALWAYS_NEEDED + (_FOR_TESTS if any(PARTS[p].tests for p in options.parts) else ())
    needed += ("numba",) if options.rehearse else ()
    if missing := [package for package in needed if not _is_installed(package)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install, or name another with PYTHON=."
        )
    options.output.mkdir(parents=True, exist_ok=True)
    verdicts = []
    with _importable_checkout():
        frameworks, card = _frameworks_and_card(options.rehearse)
        unseen = [name for name in FRAMEWORKS if name not in frameworks]
        versions = ", ".join(f"{name} {_version(name)}" for name in (*frameworks, "triton"))
        print(heading := f"{card}. Python {platform.python_version()}, {versions}.", flush=True)
        for at, name in enumerate(options.parts):
            left = options.seconds - (time.monotonic() - started)
            share = PARTS[name].share / sum(PARTS[each].share for each in options.parts[at:])
            command, log = (
                _command(PARTS[name], frameworks, options),
                options.output / f"{name}.txt",
            )
            # JAX would compile each CPU kernel too, in case a model is moved there.
            is_gpu_only = not options.rehearse and not PARTS[name].has_workers
            os.environ["TEST_WITHOUT"] = " ".join([*unseen, "numba"] if is_gpu_only else unseen)
            verdicts.append(_run(command, log, heading, None if options.rehearse else left * share))
            print(f"{name}: {log.read_text().splitlines()[-1]}; see {log}", flush=True)
    return 0 if set(verdicts) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
