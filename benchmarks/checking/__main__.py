"""Time and memory of `isolayer check` on real models, one backend at a time. It needs Linux.

python -m benchmarks.checking [MODEL [BACKEND]]
"""

import contextlib
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

# Seconds and gigabytes.
TARGETS = {"cnn": (120, 3), "resnet": (300, 4), "resnet_224": (300, 4)}
BACKENDS = ("torch", "jax", "tensorflow")


def resident(pid: int) -> int:
    """The bytes that a process and all its descendants hold."""
    with contextlib.suppress(OSError):  # it has just ended
        folder = Path("/proc", str(pid))
        pages = int((folder / "statm").read_text().split()[1])
        children = " ".join(file.read_text() for file in folder.glob("task/*/children")).split()
        return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident, map(int, children)))
    return 0


def cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def meets_targets(model: str, backend: str) -> bool:
    file = Path(__file__).with_name("models.py")
    command = [sys.executable, "-m", "isolayer.cli", "check", str(file)]
    start, cpu_start, peak = time.perf_counter(), cpu_time(), 0
    with subprocess.Popen([*command, "--layer", model, "--backend", backend]) as process:
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(0.05)
    wall, cpu = time.perf_counter() - start, cpu_time() - cpu_start
    print(f"{model} on {backend}: {wall:.0f} s ({cpu:.0f} s of CPU), {peak / 1e9:.2f} GB\n")
    seconds, gigabytes = TARGETS[model]
    return not process.returncode and wall < seconds and peak < gigabytes * 1e9


if __name__ == "__main__":
    models, backends = sys.argv[1:2] or TARGETS, sys.argv[2:3] or BACKENDS
    results = [meets_targets(model, backend) for model in models for backend in backends]
    sys.exit(not all(results))
