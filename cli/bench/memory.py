"""How far the resident memory of this process rises."""

from collections.abc import Callable
from pathlib import Path

from isolayer.conformance.oracle.memory import release

# To start the process with. glibc cannot trim the end of a thread's own arena, where a call on
# JAX's or TensorFlow's threads would find its memory already counted.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}
_PROCESS = Path("/proc/self")


def _status(name: str) -> int:
    lines = dict(line.split(":", 1) for line in (_PROCESS / "status").read_text().splitlines())
    return 1024 * int(lines[name].split()[0])


def growth(run: Callable[[], object]) -> int | None:
    """The peak during the call, in bytes above what the process held before it; on Linux only."""
    release()  # or the call could hide in memory that was freed before it
    try:
        (_PROCESS / "clear_refs").write_text("5")
        before = _status("VmHWM")
    except (OSError, KeyError):
        before = None
    run()
    return None if before is None else max(_status("VmHWM") - before, 0)
