"""Branches and loops: Python's own, which `torch.compile` gets as one op each."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from isolayer.backends.torch import private
from isolayer.backends.torch.compiled_loops import as_one_op, compilable
from isolayer.backends.torch.transforms import is_compiling_to_run, is_exporting
from isolayer.spec.errors import UNBOUNDED_GRADIENT, SpecError
from isolayer.spec.ir.prefixes import Joins, prefixes

_Tensors: TypeAlias = Sequence[torch.Tensor]
_Step: TypeAlias = Callable[..., _Tensors]
_Results: TypeAlias = Sequence[_Tensors]  # of each function
_Uses: TypeAlias = Sequence[torch.Tensor | torch.nn.Module]
_MOST_UNROLLED = 4


def _becomes_an_op() -> bool:
    return is_compiling_to_run() and not private.is_transforming()


def _with_zero_gradients(results: _Tensors, uses: _Uses) -> _Tensors:
    """Autograd would give None to the tensors and layers of code that has not run.

    An optimiser would then skip them, as it does on no other backend, and DDP would wait for them.
    """
    held = ([each] if isinstance(each, torch.Tensor) else each.parameters() for each in uses)
    arrays = [x for each in held for x in each if x.requires_grad and not private.is_wrapper(x)]
    if not arrays or not torch.is_grad_enabled():
        return results
    zero = torch.cat([x[None][:0].flatten() for x in arrays]).sum()
    return [y - zero.to(y.dtype) if y.is_floating_point() else y for y in results]


def _copies(tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """PyTorch's own control flow takes no aliases, and wants all of one layout."""
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


def _taken_branch(branches: Sequence[_Step], operands: _Tensors) -> _Tensors:
    return branches[0 if operands[0] else 1](*operands)


_TAKEN_BRANCH = compilable(_taken_branch)


def cond(flag: torch.Tensor, if_true: _Step, if_false: _Step, uses: _Uses = ()) -> _Tensors:
    if is_exporting():
        return torch.cond(flag, lambda: _copies(if_true()), lambda: _copies(if_false()))

    def like(given: _Tensors, results: _Results) -> _Tensors:
        return [*map(torch.add, *results)]

    branches = [lambda _: if_true(), lambda _: if_false()]
    if _becomes_an_op() and (results := as_one_op(_TAKEN_BRANCH, branches, [flag], like)):
        return results
    return _with_zero_gradients(if_true() if flag else if_false(), uses)


class _RefusedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(y: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: _Tensors, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return tangent.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> NoReturn:
        raise SpecError(UNBOUNDED_GRADIENT)


def _last_state(functions: Sequence[_Step], state: _Tensors, max_steps: int = -1) -> _Tensors:
    """With no bound it keeps the graph of at most one turn, which shows that a gradient is due."""
    (condition, step), done, sources = functions, 0, [x for x in state if x.requires_grad]
    # A cut would lose tangents, and `vmap` hides which tensors need a gradient.
    cuts = max_steps < 0 and not private.is_transforming()
    while done != max_steps and condition(*[x.detach() for x in state])[0]:
        state, done = step(*([x.detach() for x in state] if cuts else state)), done + 1
        sources = sources or [x for x in state if x.requires_grad]
    if max_steps >= 0 or (cuts and not sources):
        return state
    return [_RefusedGradient.apply(y, *sources) if y.is_floating_point() else y for y in state]


_LAST_STATE = compilable(_last_state)


def while_loop(
    condition: Callable[..., torch.Tensor],
    step: _Step,
    state: _Tensors,
    max_steps: int | None = None,
    uses: _Uses = (),
) -> _Tensors:
    if is_exporting():
        return _exported_loop(condition, step, state, max_steps)
    functions = [lambda *xs: [condition(*xs)], step]
    bound = [] if max_steps is None else [max_steps]

    def like(given: _Tensors, results: _Results) -> _Tensors:
        return [*map(torch.add, given, results[1])]

    if _becomes_an_op() and (results := as_one_op(_LAST_STATE, functions, state, like, bound)):
        return results
    last = _last_state(functions, state, *bound)
    return _with_zero_gradients(last, uses) if last is state and bound else last


def _exported_loop(
    condition: Callable[..., torch.Tensor], step: _Step, state: _Tensors, max_steps: int | None
) -> _Tensors:
    def is_on(done: torch.Tensor, *xs: torch.Tensor) -> torch.Tensor:
        return condition(*xs).clone() if max_steps is None else condition(*xs) & (done < max_steps)

    start = _copies([state[0].new_zeros((), dtype=torch.int64), *state])
    return private.while_loop(is_on, lambda done, *xs: (done + 1, *_copies(step(*xs))), start)[1:]


def _turns(steps: Sequence[_Step], operands: _Tensors, count: int, reverse: int) -> _Tensors:
    """The first `count` operands are the carries."""
    [step], carries, sequences = steps, operands[:count], operands[count:]
    if sequences[0].shape[0] == 0:  # one turn on zeros shows the shapes of the rows
        blanks = [x.sum(0).to(x.dtype) for x in sequences]
        return [*carries, *(y[None][:0] for y in step(*carries, *blanks)[count:])]
    turns, order = [], -1 if reverse else 1
    for rows in list(zip(*(x.unbind() for x in sequences), strict=True))[::order]:
        results = step(*carries, *rows)
        carries = results[:count]
        turns.append(results[count:])
    return [*carries, *(torch.stack(rows[::order]) for rows in zip(*turns, strict=True))]


_TURNS = compilable(_turns)


def scan(step: _Step, carries: _Tensors, sequences: _Tensors, reverse: bool = False) -> _Tensors:
    """An export unrolls it. So does `torch.compile`, if it is always short."""
    count, length, operands = len(carries), sequences[0].shape[0], [*carries, *sequences]

    def like(given: _Tensors, results: _Results) -> _Tensors:
        stacks = [y.expand(length, *y.shape) for y in results[0][count:]]
        return [*map(torch.add, given[:count], results[0]), *stacks]

    if _becomes_an_op() and not statically_known_true(length <= _MOST_UNROLLED):
        options = [count, int(reverse)]
        if results := as_one_op(_TURNS, [step], operands, like, options, len(sequences)):
            return results
    return _turns([step], operands, count, reverse)


def _alternate(a: torch.Tensor, b: torch.Tensor, axis: int) -> torch.Tensor:
    at = axis % a.ndim
    return torch.stack([a, b], at + 1).flatten(at, at + 1)


def associative_scan(combine: _Step, sequences: _Tensors, axis: int = 0) -> _Tensors:
    return prefixes(combine, sequences, axis, Joins(torch.cat, _alternate))
