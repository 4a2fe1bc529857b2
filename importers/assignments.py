"""Captures what each call leaves in a module's buffers.

`torch.export` forgets a buffer that is replaced, and knows only the last value of one that is
written to. So a mark takes each buffer as a call ends, and stands for it from then on.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from isolayer.importers import private


@torch.library.custom_op("isolayer::assigned", mutates_args=())
def _assigned(x: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("it is only ever captured")


@_assigned.register_fake
def _(x: Any, buffer: Any) -> Any:
    return torch.empty_like(x)


@contextlib.contextmanager
def marked(modules: Collection[nn.Module]) -> Iterator[list[torch.Tensor]]:
    """The marks, which the graph must return or it would drop them."""
    buffers = {each: dict(private.buffers_of(each)) for each in modules}
    marks: list[torch.Tensor] = []

    def mark(module: nn.Module, *_: Any) -> None:
        own = private.buffers_of(module)
        for name, buffer in buffers[module].items():
            if buffer is not None and own[name] is not None:
                marks.append(_assigned(own[name], buffer))
                own[name] = marks[-1]

    with contextlib.ExitStack() as undo:
        for each in modules:
            undo.callback(private.buffers_of(each).update, buffers[each])
            undo.enter_context(each.register_forward_hook(functools.partial(mark, each)))
            mark(each)
        yield marks
        for each in modules:
            mark(each)


def without_marks(graph: Graph) -> list[Node]:
    """Later nodes read the buffer itself again. It gives the marks at which one changes."""
    changes = []
    for node in graph.nodes:
        if node.target is torch.ops.isolayer.assigned.default:
            new, buffer = node.args
            shapes = [[*map(private.expression_of, x.meta["val"].shape)] for x in (new, buffer)]
            # One that takes another shape is a table that each call can work out again.
            fits = shapes[0] == shapes[1]
            node.replace_all_uses_with(buffer if fits else new)
            changes += [node] if fits and new is not buffer else []
    return changes
