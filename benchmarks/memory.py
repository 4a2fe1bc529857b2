"""How far the resident memory of this process rises. It needs Linux, for /proc."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _status(name: str) -> int:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(lines[name].split()[0])


def growth(run: Callable[[], Any]) -> int:
    """The peak during the call, in bytes above what the process held before it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed before it
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    run()
    return _status("VmHWM") - before
