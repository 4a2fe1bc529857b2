"""A branch or a loop as one op under `torch.compile`, so that its length costs no compiling.

Dynamo traces one turn, into a graph that takes whatever the loop's functions capture. The op runs
the eager loop, its driver, on the parts of that graph, and its backward pass runs that again under
autograd. PyTorch's own `scan` would not do: with Inductor 2.13 it gives wrong gradients for a GRU,
and compiles again for each length.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from isolayer.backends.torch import private
from isolayer.backends.torch.transforms import OP_LIBRARY

_Tensors: TypeAlias = Sequence[torch.Tensor]
_Function: TypeAlias = Callable[..., _Tensors]
# By key. A standalone file may be loaded twice, and its copies share one op.
_CALLS: dict[str, Any] = vars(getattr(torch.ops, OP_LIBRARY)).setdefault("_loop_calls", {})


def _placeholder(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Any float may come to need a gradient in a later turn, and Dynamo must not assume less."""
    y = torch.empty(shape, dtype=x.dtype, device=x.device)
    return y.requires_grad_(x.is_floating_point() and torch.is_grad_enabled())


# These three only mark places in Dynamo's graph, where their keywords identify them.
@torch.compiler.allow_in_graph
def _entering(x: torch.Tensor, *, is_sequence: bool) -> torch.Tensor:
    return _placeholder(x, x.shape[1:] if is_sequence else x.shape)


@torch.compiler.allow_in_graph
def _returning(*, returned: _Tensors) -> _Tensors:
    return [_placeholder(y, y.shape) for y in returned]


@torch.compiler.allow_in_graph
def _leaving(like: _Tensors, marked: Any, *, loop_options: Sequence[int]) -> _Tensors:
    return [_placeholder(y, y.shape) for y in like]


def compilable(driver: _Function) -> Callable[..., Any]:
    """For `driver(functions, operands, *options)`, what `as_one_op` takes."""
    return functools.partial(_with_graph, driver)


def as_one_op(
    driver: Callable[..., Any],
    functions: Sequence[_Function],
    operands: _Tensors,
    like: Callable[[_Tensors, Sequence[_Tensors]], _Tensors],
    options: Sequence[int] = (),
    sequences: int = 0,
) -> _Tensors | None:
    """Each function takes all the operands, but only a row of the last few, the `sequences`.

    From those arguments and each function's results, `like` gives the types of the op's results.
    Returns None, and has run nothing, if Dynamo cannot trace the functions as one graph.
    """
    first = len(operands) - sequences

    def one_turn() -> _Tensors:
        given = [_entering(x, is_sequence=at >= first) for at, x in enumerate(operands)]
        results = [_returning(returned=[*function(*given)]) for function in functions]
        return _leaving(like(given, results), [given, results], loop_options=[*options])

    # A float that Dynamo first read in there as a symbol could be used nowhere else.
    return private.traced_once(driver, lambda: private.with_fixed_floats(one_turn))


def _marks(turn: torch.fx.GraphModule, keyword: str) -> list[Any]:
    return [node for node in turn.graph.nodes if keyword in node.kwargs]


def _part(turn: torch.fx.GraphModule, operands: list[Any], nodes: list[Any], results: Any) -> Any:
    """A function of all inputs and then these operands, which runs these nodes."""
    graph, copies = torch.fx.Graph(), {}
    for at, node in enumerate([*turn.graph.find_nodes(op="placeholder"), *operands]):
        copies[node] = graph.placeholder(f"given_{at}")

    def copied(node: torch.fx.Node) -> torch.fx.Node:
        if node not in copies:  # an earlier part may have worked out a size
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for node in nodes:
        copied(node)
    graph.output(torch.fx.map_arg([*results], copied))
    return torch.fx.GraphModule(turn, graph).forward


class _Loop:
    """Its inputs are those of Dynamo's graph: tensors, and sizes that are not static."""

    def __init__(self, driver: _Function, turn: torch.fx.GraphModule) -> None:
        nodes, entering = [*turn.graph.nodes], _marks(turn, "is_sequence")
        inputs, [end] = turn.graph.find_nodes(op="placeholder"), _marks(turn, "loop_options")
        self._driver, self._places = driver, [inputs.index(node.args[0]) for node in entering]
        self._functions = []
        for start, stop in itertools.pairwise([entering[-1], *_marks(turn, "returned")]):
            between = nodes[nodes.index(start) + 1 : nodes.index(stop)]
            own = [node for node in between if "returned" not in _keywords_of_sources(node)]
            self._functions.append(_part(turn, entering, own, stop.kwargs["returned"]))
        self._options = _part(turn, [], [], end.kwargs["loop_options"])
        self._dtypes = [y.dtype for y in private.traced_value(end)]

    def run(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        functions = [functools.partial(each, *inputs) for each in self._functions]
        operands = [inputs[at] for at in self._places]
        results = self._driver(functions, operands, *self._options(*inputs))
        return tuple(y.to(dtype) for y, dtype in zip(results, self._dtypes, strict=True))


def _keywords_of_sources(node: torch.fx.Node) -> list[str]:
    return [keyword for source in node.all_input_nodes for keyword in source.kwargs]


@dataclass(frozen=True)
class _Call:
    """What one use of the op fixes."""

    loop: _Loop
    turn: torch.fx.GraphModule
    inputs: Sequence[Any]  # `Tensor` or `int` for each that the op is given, or else its value
    device: str
    autocast: torch.dtype | None

    def apply(self, function: _Function, tensors: _Tensors, sizes: Sequence[int]) -> _Tensors:
        rest: dict[Any, Any] = {torch.Tensor: iter(tensors), int: iter(sizes)}
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return function(*(next(rest[x]) if x in rest else x for x in self.inputs))


def _with_graph(driver: _Function, turn: Callable[..., Any]) -> Callable[..., _Tensors | None]:
    """Stands in Dynamo's graph, so it runs as that is compiled, and inside any outer loop."""
    if not isinstance(turn, torch.fx.GraphModule):  # after a graph break
        return lambda: None
    if "isolayer_loop" not in turn.meta:
        turn.meta["isolayer_loop"] = _Loop(driver, turn)
    loop = turn.meta["isolayer_loop"]
    return functools.partial(_as_op, loop, turn) if private.is_tracing() else loop.run


def _as_op(loop: _Loop, turn: torch.fx.GraphModule, *inputs: Any) -> _Tensors:
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    # A DTensor has no rule for the op. A module of the user's own may not bear a second run.
    if any(map(private.is_wrapper, tensors)) or private.has_effects(turn, inputs):
        return loop.run(*inputs)
    kinds, device = [*map(_kind_of, inputs)], tensors[0].device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # Caches of compiled code know the op only by its key.
    text = repr((turn.print_readable(print_output=False), kinds, device, autocast))
    key = f"{hashlib.sha256(text.encode()).hexdigest()[:32]}-{len(_CALLS)}"
    _CALLS[key] = _Call(loop, turn, kinds, device, autocast)
    sizes = [x for x, kind in zip(inputs, kinds, strict=True) if kind is int]
    return tuple(_LOOP(key, tensors, sizes))


def _kind_of(x: Any) -> Any:
    if isinstance(x, torch.Tensor | int | torch.SymInt):
        return torch.Tensor if isinstance(x, torch.Tensor) else int
    return float(x)


def _own(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _results(key: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    with torch.no_grad():
        return [*map(_own, _CALLS[key].apply(_CALLS[key].loop.run, tensors, sizes))]


def _results_like(key: str, tensors: _Tensors, sizes: Sequence[int]) -> _Tensors:
    with torch.no_grad():
        return [*_CALLS[key].apply(_CALLS[key].turn, tensors, sizes)]


def _gradients(
    key: str,
    tensors: list[torch.Tensor],
    sizes: list[int],
    needed: list[int],
    cotangents: list[torch.Tensor],
) -> list[torch.Tensor]:
    with private.with_autograd():
        tensors = [x.detach().requires_grad_(at in needed) for at, x in enumerate(tensors)]
        results = _CALLS[key].apply(_CALLS[key].loop.run, tensors, sizes)
        pairs = zip([y for y in results if y.is_floating_point()], cotangents, strict=True)
        reached = [(y, cotangent) for y, cotangent in pairs if y.requires_grad]
        sources = [tensors[at] for at in needed]
        if not reached:
            return [x.new_zeros(x.shape) for x in sources]
        targets, weights = zip(*reached, strict=True)
        return [*map(_own, torch.autograd.grad(targets, sources, weights, materialize_grads=True))]


def _gradients_like(key: str, tensors: _Tensors, sizes: Any, needed: Any, _: Any) -> _Tensors:
    return [tensors[at].new_empty(tensors[at].shape) for at in needed]


def _loop_op() -> Any:
    if hasattr(library := getattr(torch.ops, OP_LIBRARY), "loop"):
        return library.loop.default
    tags = [torch.Tag.cudagraph_unsafe]  # they read flags on the host
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(f"{OP_LIBRARY}::loop", _results)
    backward = define(f"{OP_LIBRARY}::loop_backward", _gradients)
    forward.register_fake(_results_like)
    backward.register_fake(_gradients_like)

    def save(ctx: Any, inputs: tuple[Any, ...], output: _Tensors) -> None:
        ctx.key, tensors, ctx.sizes = inputs
        ctx.needed = [at for at, x in enumerate(tensors) if x.requires_grad]
        ctx.save_for_backward(*tensors)

    def pull_back(ctx: Any, cotangents: _Tensors) -> Any:
        tensors = [*ctx.saved_tensors]
        floats = [x for x in cotangents if x is not None and x.is_floating_point()]
        found = iter(backward(ctx.key, tensors, ctx.sizes, ctx.needed, floats))
        gradients = [next(found) if at in ctx.needed else None for at in range(len(tensors))]
        return None, gradients, None if ctx.sizes else []

    forward.register_autograd(pull_back, setup_context=save)
    return forward


_LOOP = _loop_op()
