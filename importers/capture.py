"""Captures one mode of a module as a graph of the table's operators, with its sizes open."""

import contextlib
import io
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils import prune

from isolayer.importers import private
from isolayer.importers.examples import Example, plain, tensors_in
from isolayer.importers.operators import name_in_table
from isolayer.importers.rewrites import Rewrites, with_open_len
from isolayer.importers.simplification import simplify

PREFIX = "module"  # of each path in the graph
# Core ATen has these whole, although PyTorch can decompose them.
_FURTHER = "grid_sampler_2d col2im im2col logit nan_to_num native_group_norm native_layer_norm"


class Captured(NamedTuple):
    program: ExportedProgram
    outline: Any  # its result, with a number in place of each tensor
    equal_sizes: list[tuple[Any, Any]]


class _Call(nn.Module):
    def __init__(self, module: nn.Module, example: Example, keep: Callable[[Any], None]) -> None:
        super().__init__()
        self.module, self._example, self._keep = module, example, keep

    def forward(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        args, kwargs = self._example.in_call(arguments)
        with Rewrites(checks_sizes=not self._example.has_fixed_sizes):
            result = plain(self.module(*args, **kwargs))
        tensors = tensors_in(result)
        places = iter(range(len(tensors)))
        self._keep(private.tree_map(lambda x: x if x is None else next(places), result))
        return tensors


def pruned_fields(module: nn.Module) -> dict[int, str]:
    """By the key of its hook, each weight that `torch.nn.utils.prune` has given a mask."""
    hooks = private.forward_hooks(module)[0].items()
    return {
        key: private.pruned_name(x) for key, x in hooks if isinstance(x, prune.BasePruningMethod)
    }


@contextlib.contextmanager
def _without_pruning(module: nn.Module) -> Iterator[None]:
    """A spec applies a mask itself, whenever the field is read."""
    with contextlib.ExitStack() as undo:
        for each in module.modules():
            hooks, parameters = private.forward_hooks(each)[0], private.parameters_of(each)
            for key, name in pruned_fields(each).items():
                undo.callback(hooks.__setitem__, key, hooks.pop(key))
                undo.callback(vars(each).__setitem__, name, vars(each).pop(name))
                parameters[name] = parameters[f"{name}_orig"]
                undo.callback(parameters.pop, name)
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A capture that fails prints the graph that it has so far."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def decompositions(kept: Collection[Any]) -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= private.decompositions_of(*(getattr(torch.ops.aten, x) for x in _FURTHER.split()))
    return {op: x for op, x in table.items() if op not in kept and not name_in_table(op)}


def captured(
    module: nn.Module, example: Example, arguments: Mapping[str, Any], kept: Collection[Any]
) -> Captured:
    outlines: list[Any] = []  # the capture undoes whatever `forward` assigns to the module
    call = _Call(module, example, outlines.append)

    def dims(x: torch.Tensor) -> list[Any]:
        count = 1 if example.has_fixed_sizes else x.ndim
        return [Dim.AUTO if n > 1 and at < count else Dim.STATIC for at, n in enumerate(x.shape)]

    sizes = private.tree_map(lambda x: x if x is None else dims(x), dict(arguments))
    with _without_pruning(module), with_open_len(module), _quietly(), torch.enable_grad():
        program = torch.export.export(
            call, (dict(arguments),), dynamic_shapes=(sizes,), strict=False
        )
        program = program.run_decompositions(decompositions(kept))
    return Captured(program, outlines[-1], simplify(program.graph))
