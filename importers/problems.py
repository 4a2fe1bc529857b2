"""What keeps a module from being imported, and where in its author's code."""

import linecache
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from isolayer.spec import SpecError

REPLACE_IT = "or give a spec for that module with Importer(specs=...)."
ON_VALUES = (
    f"a branch or a shape depends on a tensor's values. Rewrite it with torch.where, {REPLACE_IT}"
)
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent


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


def frames_of(node: torch.fx.Node) -> list[Frame]:
    """From the outermost `forward` to the innermost."""
    found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return [Frame(file, int(line)) for file, line in found]


def authors_frame(frames: list[Frame]) -> Frame | None:
    own = [x for x in frames if not any(map(Path(x.file).is_relative_to, _LIBRARIES))]
    return (own or frames)[-1] if frames else None


def untranslated(operator: object, reason: str = "") -> str:
    return (
        f"the operator {operator} has no translation{f', since {reason}' * bool(reason)}. "
        f"Give one with Importer(translations=...), {REPLACE_IT}"
    )


def refusal(module: torch.nn.Module, problems: Iterable[Problem]) -> SpecError:
    """Equal blocks have the same problem, which is listed once."""
    paths: dict[tuple[Frame | None, str], dict[str, None]] = {}
    for path, frame, text in problems:
        paths.setdefault((frame, text), {})[path or "the top module"] = None
    lines = [f"{type(module).__name__} cannot be imported:"]
    for (frame, text), found in paths.items():
        lines.append(f"- in {', '.join(found)}: {text}")
        lines += [f"    at {frame.file}:{frame.line}: {frame.text}"] if frame else []
    return SpecError("\n".join(lines))
