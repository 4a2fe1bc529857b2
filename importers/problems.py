"""What keeps a module from being imported, and where in its author's code."""

import linecache
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from isolayer.spec import SpecError

REPLACE_IT = "or give a spec for that module with Importer(specs=...)."
ON_VALUES = (
    f"a branch or a shape depends on a tensor's values. Rewrite it with torch.where, {REPLACE_IT}"
)
_WITHOUT_TRAINING = (
    "Only training has these. To do without that mode, use Importer(evaluation_only=True) or "
    "--evaluation-only."
)
_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parent


class Frame(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Problem(NamedTuple):
    path: str
    frame: Frame | None
    text: str
    in_training: bool = False


def frames_of(node: torch.fx.Node) -> list[Frame]:
    """From the outermost `forward` to the innermost."""
    found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return [Frame(file, int(line)) for file, line in found]


def frame_of(function: object) -> Frame | None:
    code = getattr(function, "__code__", None)
    return Frame(code.co_filename, code.co_firstlineno) if code else None


def running_frames() -> list[Frame]:
    """Those of the module's call, from the outermost."""
    frames = [Frame(x.f_code.co_filename, line) for x, line in traceback.walk_stack(None)][::-1]
    first = next(at for at, x in enumerate(frames) if Path(x.file).is_relative_to(_OURS))
    return frames[first:]


def authors_frame(frames: list[Frame]) -> Frame | None:
    """The innermost that is not PyTorch's; or else that of PyTorch's layer."""
    frames = [x for x in frames if x.text and not Path(x.file).is_relative_to(_OURS)]
    own = [x for x in frames if not Path(x.file).is_relative_to(_TORCH)]
    layers = [x for x in frames if Path(x.file).is_relative_to(_TORCH / "nn" / "modules")]
    return next(reversed(own or layers), None)


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def untranslated(operator: object, reason: str = "") -> str:
    return (
        f"the operator {operator} has no translation{f', since {reason}' * bool(reason)}. "
        f"Give one with Importer(translations=...), {REPLACE_IT}"
    )


def listed(problems: Iterable[Problem]) -> list[str]:
    """Equal blocks have the same problem, which is listed once."""
    paths: dict[tuple[Frame | None, str], dict[str, None]] = {}
    for path, frame, text, _ in problems:
        paths.setdefault((frame, text), {})[path or "the top module"] = None
    return [
        f"in {', '.join(found)}: {text}"
        + (f"\n    at {frame.file}:{frame.line}: {frame.text}" if frame else "")
        for (frame, text), found in paths.items()
    ]


def refusal(module: torch.nn.Module, problems: Iterable[Problem]) -> SpecError:
    problems = [*problems]
    lines = [f"{type(module).__name__} cannot be imported:", *(f"- {x}" for x in listed(problems))]
    if all(x.in_training for x in problems):
        lines.append(_WITHOUT_TRAINING)
    return SpecError("\n".join(lines))
