"""Captures one mode of a module as a graph of the table's operators, with its sizes open."""

import contextlib
import functools
import io
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.nn.utils import prune

from isolayer.importers import private
from isolayer.importers.assignments import marked, without_marks
from isolayer.importers.examples import Example, plain, tensors_in
from isolayer.importers.operators import name_in_table
from isolayer.importers.rewrites import Rewrites, with_open_len
from isolayer.importers.simplification import simplify
from isolayer.importers.state import preserved

PREFIX = "module"  # of each path in the graph
# Core ATen has these whole, although PyTorch can decompose them.
_FURTHER = "grid_sampler_2d col2im im2col logit nan_to_num native_group_norm native_layer_norm"


class Captured(NamedTuple):
    program: ExportedProgram
    outline: Any  # its result, with a number in place of each tensor
    equal_sizes: list[tuple[Any, Any]]
    assignments: list[Node]  # each has a new value and its buffer


class _Call(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        example: Example,
        tracked: Collection[nn.Module],
        keep: Callable[[Any], None],
    ) -> None:
        super().__init__()
        self._tracked = [each for each in module.modules() if each in tracked]
        self.module, self._example, self._keep = module, example, keep

    def forward(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        args, kwargs = self._example.in_call(arguments)
        rewrites = Rewrites(checks_sizes=not self._example.has_fixed_sizes)
        with marked(self._tracked) as marks, rewrites:
            result = plain(self.module(*args, **kwargs))
        tensors = tensors_in(result)
        places = iter(range(len(tensors)))
        self._keep(private.tree_map(lambda x: x if x is None else next(places), result))
        return [*tensors, *marks]


def masked_weights(root: nn.Module) -> dict[nn.Module, dict[int, str]]:
    """By the key of its hook, each weight that `torch.nn.utils.prune` has given a mask.

    One that is frozen or tied is left out: `mask=` is for a trainable, and covers all its uses.
    """
    uses = Counter(id(x) for each in root.modules() for x in private.parameters_of(each).values())
    found: dict[nn.Module, dict[int, str]] = {each: {} for each in root.modules()}
    for module, own in found.items():
        for key, hook in private.forward_hooks(module)[0].items():
            if isinstance(hook, prune.BasePruningMethod):
                name = private.pruned_name(hook)
                weight = getattr(module, f"{name}_orig")
                own |= {key: name} if weight.requires_grad and uses[id(weight)] == 1 else {}
    return found


def _remove_pruning(root: nn.Module) -> None:
    """A spec applies a mask itself, whenever the field is read."""
    for module, names in masked_weights(root).items():
        parameters = private.parameters_of(module)
        for key, name in names.items():
            del private.forward_hooks(module)[0][key], vars(module)[name]
            parameters[name] = parameters[f"{name}_orig"]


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


def _with_fixed_statistics(norm: Callable[..., Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """The operator gives its mean and deviation no gradient, where its decomposition would."""
    y, *statistics = norm(*args)
    return y, *(x.detach() for x in statistics)


def decompositions(kept: Collection[Any]) -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= private.decompositions_of(*(getattr(torch.ops.aten, x) for x in _FURTHER.split()))
    norm = torch.ops.aten.native_layer_norm.default
    table[norm] = functools.partial(_with_fixed_statistics, table[norm])
    return {op: x for op, x in table.items() if op not in kept and not name_in_table(op)}


def captured(
    module: nn.Module,
    example: Example,
    arguments: Mapping[str, Any],
    kept: Collection[Any],
    tracked: Collection[nn.Module],
) -> Captured:
    outlines: list[Any] = []  # the capture undoes whatever `forward` assigns to the module
    call = _Call(module, example, tracked, outlines.append)

    def dims(x: torch.Tensor) -> list[Any]:
        count = 1 if example.has_fixed_sizes else x.ndim
        return [Dim.AUTO if n > 1 and at < count else Dim.STATIC for at, n in enumerate(x.shape)]

    sizes = private.tree_map(lambda x: x if x is None else dims(x), dict(arguments))
    with preserved(module), with_open_len(module), _quietly(), torch.enable_grad():
        _remove_pruning(module)
        program = torch.export.export(
            call, (dict(arguments),), dynamic_shapes=(sizes,), strict=False
        )
        program = program.run_decompositions(decompositions(kept))
    assignments = without_marks(program.graph)
    return Captured(program, outlines[-1], simplify(program.graph), assignments)
