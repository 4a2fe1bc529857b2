"""Captures one mode of a module as a graph of the table's operators, with its sizes open."""

import contextlib
import functools
import inspect
import io
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

from isolayer.importers import private
from isolayer.importers.examples import Example, plain, tensors_in
from isolayer.importers.operators import name_in_table
from isolayer.importers.simplification import simplify

PREFIX = "module"  # of each path in the graph
_RECURRENT = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}
_MOST_TERMS = 60  # in one size
_WRITES = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"
# Core ATen has these whole, although PyTorch can decompose them.
_FURTHER = "grid_sampler_2d col2im im2col logit nan_to_num native_group_norm native_layer_norm"


class Captured(NamedTuple):
    program: ExportedProgram
    outline: Any  # its result, with a number in place of each tensor
    equal_sizes: list[tuple[Any, Any]]


@torch.library.custom_op("isolayer::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: torch.Tensor,
    states: list[torch.Tensor],
    weights: list[torch.Tensor],
    directions: int,
    time_axis: int,
    dropout: float,
) -> list[torch.Tensor]:
    """PyTorch's own operators would unroll, and so fix the length."""
    raise NotImplementedError("it is only ever captured")


@_recurrent.register_fake
def _(kind: str, x: Any, states: Any, weights: Any, directions: int, *_: Any) -> Any:
    outputs = x.new_empty((*x.shape[:2], directions * states[0].shape[-1]))
    return [outputs, *map(torch.empty_like, states)]


@torch.library.custom_op("isolayer::stand_in", mutates_args=())
def _stand_in(path: str, given: list[torch.Tensor], like: list[torch.Tensor]) -> list[torch.Tensor]:
    """The call of a module for which the user has a spec."""
    raise NotImplementedError("it is only ever captured")


@_stand_in.register_fake
def _(path: str, given: Any, like: Any) -> Any:
    return [*map(torch.empty_like, like)]


@contextlib.contextmanager
def with_stand_ins(
    module: nn.Module, paths: Collection[str], call: Callable[[], Any]
) -> Iterator[None]:
    """Each size of such a module's results follows the first equal size of its arguments."""
    seen: dict[str, list[tuple[list[int], Any]]] = {path: [] for path in paths}

    def note(path: str, _: Any, args: Any, kwargs: Any, result: Any) -> None:
        seen[path].append(([n for x in tensors_in((args, kwargs)) for n in x.shape], result))

    def stand_in(path: str, turns: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        given, (numbers, result) = tensors_in((args, kwargs)), next(turns)
        sizes = dict(zip(numbers[::-1], [n for x in given for n in x.shape][::-1], strict=True))
        like = [
            torch.empty([sizes.get(n, n) for n in y.shape], dtype=y.dtype)
            for y in tensors_in(result)
        ]
        results = iter(_stand_in(path, given, like))
        return private.tree_map(lambda y: next(results) if torch.is_tensor(y) else y, result)

    with contextlib.ExitStack() as undo:
        for path in paths:
            hook = functools.partial(note, path)
            undo.enter_context(
                module.get_submodule(path).register_forward_hook(hook, with_kwargs=True)
            )
        if paths:
            call()
    with contextlib.ExitStack() as undo:
        for path in paths:
            members = vars(module.get_submodule(path))
            members["forward"] = functools.partial(stand_in, path, itertools.cycle(seen[path]))
            undo.callback(members.pop, "forward")
        yield


class WithoutNeedlessBranches(TorchFunctionMode):
    """Answers those questions about values whose answer is known."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in private.VALIDATIONS:
            return True
        # Layer drop, `if torch.rand([]) < rate`, with the usual rate of 0.
        is_less = function in (torch.Tensor.lt, torch.Tensor.__lt__)
        is_never = is_less and isinstance(args[1], int | float) and args[1] <= 0
        if is_never and any(args[0] is draw for draw in self._draws):
            return False
        result = function(*args, **kwargs or {})
        if function is torch.rand and result.ndim == 0:
            self._draws.append(result)
        return result


class IntricateSizeError(BaseException):
    """Not an `Exception`, so that no code of the module or of PyTorch catches it."""


def _check_sizes(result: Any) -> None:
    """Padding to windows doubles an expression in each block, and SymPy would take hours."""
    for size in (private.expression_of(n) for y in tensors_in(result) for n in y.shape):
        if not isinstance(size, int) and _count_of_terms(size) > _MOST_TERMS:
            raise IntricateSizeError


@functools.lru_cache(1024)
def _count_of_terms(size: Any) -> int:
    return 1 + sum(map(_count_of_terms, size.args))


class _Rewrites(WithoutNeedlessBranches):
    def __init__(self, checks_sizes: bool) -> None:
        super().__init__()
        self._checks_sizes = checks_sizes
        self._without_gradient: dict[int, torch.Tensor] = {}

    def _detached(self, x: Any) -> Any:
        if not (torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())):
            return x
        return x if id(x) in self._without_gradient else x.detach()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The decomposed graph would forget `torch.no_grad()`.
        is_stopped = not torch.is_grad_enabled() and not private.is_in_autograd_function()
        name = getattr(function, "__name__", "")
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if is_stopped and name not in ("__get__", "__set__"):
            rest, kwargs = private.tree_map(self._detached, (args[is_write:], kwargs))
            args = *args[:is_write], *rest
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            x, state, weights, _, _, dropout, train, both, batch_first = args
            options = 1 + both, int(batch_first), float(dropout * train)
            return tuple(_recurrent(_RECURRENT[function], x, tensors_in(state), weights, *options))
        if function is torch.cdist and (kwargs or {}).get("compute_mode", "").endswith("necessary"):
            # It would choose by the number of rows, and so limit that.
            kwargs = kwargs | {"compute_mode": "use_mm_for_euclid_dist"}
        result = super().__torch_function__(function, types, args, kwargs)
        if self._checks_sizes:
            _check_sizes(result)
        if is_stopped and name != "__get__" and not is_write:
            self._without_gradient |= {id(y): y for y in tensors_in(result)}
        return result


class _Call(nn.Module):
    def __init__(self, module: nn.Module, example: Example, keep: Callable[[Any], None]) -> None:
        super().__init__()
        self.module, self._example, self._keep = module, example, keep

    def forward(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        args, kwargs = self._example.in_call(arguments)
        with _Rewrites(checks_sizes=not self._example.has_fixed_sizes):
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
def _with_open_len(module: nn.Module) -> Iterator[None]:
    """Python's own `len` gives only an int, so `len(x)` would fix the batch."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)

    with contextlib.ExitStack() as undo:
        for kind in {type(each) for each in module.modules()}:
            members = getattr(inspect.unwrap(kind.forward), "__globals__", {})
            if "len" not in members and not members.get("__name__", "").startswith("torch."):
                members["len"] = length
                undo.callback(members.pop, "len")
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
    with _without_pruning(module), _with_open_len(module), _quietly(), torch.enable_grad():
        program = torch.export.export(
            call, (dict(arguments),), dynamic_shapes=(sizes,), strict=False
        )
        program = program.run_decompositions(decompositions(kept))
    return Captured(program, outlines[-1], simplify(program.graph))
