"""Branches and loops that are decided at run time."""

import contextlib
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from isolayer.spec.errors import SpecError, current_line, warn_at
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.nests import Nest, flatten
from isolayer.spec.ir.shapes import agree, agree_shapes, around, demand
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.tuples import tuple_like
from isolayer.spec.ops.complex_tensor import Complex
from isolayer.spec.ops.loop_streams import (
    NO_STREAM,
    drawing_branch,
    drawing_step,
    first_count,
    with_key,
)
from isolayer.spec.ops.manipulation import moveaxis
from isolayer.spec.ops.random import dropout, normal
from isolayer.spec.ops.record import Operand, Trial, as_tensor, checked_size, trial
from isolayer.spec.tensor import Tensor


class _Nested(NamedTuple):
    """What a user's function takes or gives: tensors, and the containers around them."""

    leaves: list[Tensor]
    nest: Nest
    tensors: list[Tensor]  # the leaves, with each complex one as its two parts

    def around(self, tensors: Sequence[Tensor]) -> Any:
        parts = (tensor.handle() for tensor in tensors)
        return self.nest.filled(
            Complex(next(parts), next(parts)) if isinstance(leaf, Complex) else next(parts)
            for leaf in self.leaves
        )

    def __str__(self) -> str:
        return repr(self.nest.filled(leaf.type for leaf in self.leaves))


def _parts(leaves: Sequence[Tensor]) -> list[Tensor]:
    """A graph holds a complex value as two tensors."""
    return [y for x in leaves for y in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def _is_array(value: object) -> bool:
    """A list of numbers is one array, as it is for any op."""
    return isinstance(value, list) and bool(value) and all(map(_is_number_or_array, value))


def _is_number_or_array(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number_or_array, value))
    return _is_array(value) or not isinstance(value, Tensor | list | dict | None)


def _nested(value: object) -> _Nested:
    leaves, nest = flatten(value, _is_array)
    leaves = [*map(as_tensor, leaves)]
    return _Nested(leaves, nest, _parts(leaves))


def _like(model: _Nested, value: object, message: Callable[[_Nested], str]) -> list[Tensor]:
    """The tensors of `value` in the model's order. They must have its containers and its types."""
    found = _nested(value)
    leaves = model.nest.leaves_of(found.nest.filled(found.leaves))
    if leaves is None or len(found.leaves) != len(model.leaves):
        raise SpecError(message(found))
    for new, old in zip(leaves, model.leaves, strict=True):
        if not isinstance(new, Tensor) or new.dtype != old.dtype:
            raise SpecError(message(found))
        if _parts([new])[0].dtype != _parts([old])[0].dtype:
            raise SpecError(f"{message(found)} Here the parts of a complex value differ in dtype.")
        agree_shapes(new.type.shape, old.type.shape, message(found))
    return _parts(leaves)


def _flag(value: Any, subject: str) -> Tensor:
    flag = None if value is None else as_tensor(value)
    if flag is None or flag.dtype != dtypes.BOOL or flag.type.shape:
        raise SpecError(
            f"{subject} is {flag.type if flag is not None else None}, but must be one bool. Reduce "
            "a comparison with ops.any or ops.all, or choose for each entry with ops.where."
        )
    return flag


def _captured(function: object) -> dict[str, object]:
    """The numbers and tensors of its outer variables, and the tensors in lists and dicts there."""
    held: dict[str, object] = {}
    if isinstance(function, FunctionType):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                held[name] = value = cell.cell_contents
                if isinstance(value, list | dict):
                    pairs = value.items() if isinstance(value, dict) else enumerate(value)
                    held |= {f"{name}[{key!r}]": x for key, x in pairs if isinstance(x, Tensor)}
    return {name: _identity(x) for name, x in held.items() if isinstance(x, Tensor | int | float)}


def _identity(x: Tensor | float) -> object:
    """A write keeps a tensor's object, but changes its key."""
    x = x.any_part if isinstance(x, Complex) else x
    return x.key if isinstance(x, Tensor) else x


def _watched(name: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """A step is traced once, so no turn would see what an earlier one changed outside."""
    line = current_line()

    def call(*arguments: Any) -> Any:
        before, result = _captured(step), step(*arguments)
        for variable, key in _captured(step).items():
            if line and before.get(variable, key) is not key:
                problem = (
                    f"the step changes `{variable}`, which lies outside it, but each turn starts "
                    "from the old value. Make it a part of what the loop carries."
                )
                warn_at(line, f"ops.{name}", problem)
        return result

    return call


def cond(flag: Operand, if_true: Callable[..., Any], if_false: Callable[..., Any], *xs: Any) -> Any:
    """`if_true(*xs)` if the bool `flag` holds, and else `if_false(*xs)`, like `jax.lax.cond`.

    Only that branch runs, and the other adds exactly 0 to gradients. Both return the same types:
    a tensor, or tuples, lists and dicts of tensors.

    >>> run(lambda: ops.cond(ops.sum([1, -5]) > 0, ops.sqrt, ops.abs, [1.0, -5.0]))
    array([1., 5.])
    """
    flag, given = _flag(flag, "ops.cond: the flag"), _nested(xs)
    first: dict[str, _Nested] = {}

    def branch(name: str, function: Callable[..., Any]) -> Callable[[], list[Tensor]]:
        if not callable(function):
            raise SpecError(f"ops.cond: {name} is no function. Write `lambda: ...` around it.")

        def flat() -> list[Tensor]:
            result = function(*given.around(given.tensors))
            if not first or name in first:
                first[name] = _nested(result)
            [(other, model)] = first.items()
            if not model.tensors:
                raise SpecError(f"ops.cond: {other} returns {model}. Return a tensor.")
            return _like(
                model,
                result,
                lambda found: (
                    f"ops.cond: {other} returns {model}, but {name} returns {found}. Give both the "
                    "same containers, shapes and dtypes, with ops.broadcast_to or ops.astype."
                ),
            )

        return flat

    def attempt(key: Tensor | None) -> list[Tensor]:
        first.clear()
        when_true = drawing_branch(branch("if_true", if_true), key)
        when_false = drawing_branch(branch("if_false", if_false), key)
        return active_run("ops.cond").cond(flag, when_true, when_false, given.tensors)

    results = with_key(attempt)
    return next(iter(first.values())).around(results)


def while_loop(
    condition: Callable[[Any], Operand],
    step: Callable[[Any], Any],
    state: Any,
    max_steps: Extent | None = None,
) -> Any:
    """Runs `state = step(state)` while `condition(state)` holds, and returns the last state.

    The state is a tensor, or tuples, lists and dicts of tensors, whose types stay the same. The
    loop also ends after `max_steps`. Without that bound, a gradient through it is an error.

    >>> run(lambda: ops.while_loop(lambda x: x < 100, lambda x: 2 * x, 3))
    array(192)
    """
    start = _nested(state)
    if not start.tensors:
        raise SpecError(f"ops.while_loop: the state is {state!r}. Give it a tensor.")
    if max_steps is not None:
        max_steps = checked_size("ops.while_loop: max_steps", max_steps)
        demand(max_steps >= 0, "ops.while_loop: max_steps is negative. Give 0 or more.")

    run, count = active_run("ops.while_loop"), len(start.tensors)
    step = _watched("while_loop", step)

    def flat_condition(*tensors: Tensor) -> list[Tensor]:
        with run.drawing_from(NO_STREAM):
            return [
                _flag(condition(start.around(tensors[-count:])), "ops.while_loop: the condition")
            ]

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        return _like(
            start,
            step(start.around(tensors)),
            lambda found: (
                f"ops.while_loop: the step turns the state {start} into {found}. Give `state` the "
                "containers, shapes and dtypes that the step returns."
            ),
        )

    def attempt(key: Tensor | None) -> list[Tensor]:
        carries = [*first_count(key), *start.tensors]
        return run.while_loop(flat_condition, drawing_step(flat_step, key), carries, max_steps)

    return start.around(with_key(attempt)[-count:])


def _common_length(name: str, sequences: _Nested, axis: int) -> None:
    if not sequences.tensors:
        raise SpecError(f"ops.{name} has nothing to loop over. For n turns, pass ops.arange(n).")
    first, *others = (around(x.type.shape, axis)[1] for x in sequences.tensors)
    for length in others:
        agree(first, length, f"ops.{name}: the sequences have lengths {first} and {length}.")


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A loop over an axis whose length may be known only at run time, like `jax.lax.scan`.

    It runs `carry, y = step(carry, x)` for each `x` along `axis` of `xs`, starting from `init`, and
    returns the last carry and the `y`s stacked along `axis`. Each of `init`, `xs` and `y` is a
    tensor, or tuples, lists and dicts of tensors; `init` and `y` may be None. With `reverse` it
    starts from the end, and each `y` still stands where its `x` does.

    >>> run(lambda: ops.scan(lambda total, x: (total + x, total), 0, [1, 2, 3]))
    (array(6), array([0, 1, 3]))
    """
    start, given = _nested(_with_arrays(init)), _nested(_with_arrays(xs))
    sequences = [moveaxis(x, axis, 0) for x in given.tensors]
    _common_length("scan", given, axis)
    count, row, step = len(start.tensors), _nested(None), _watched("scan", step)

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        nonlocal row
        result = step(start.around(tensors[:count]), given.around(tensors[count:]))
        if not isinstance(result, tuple) or len(result) != 2:
            raise SpecError(f"ops.scan: the step returns {result!r}. Return a pair (carry, y).")
        row = _nested(_with_arrays(result[1]))
        return [*_next_carries(start, _with_arrays(result[0])), *row.tensors]

    def attempt(key: Tensor | None) -> list[Tensor]:
        turn, carries = drawing_step(flat_step, key), [*first_count(key), *start.tensors]
        results = active_run("ops.scan").scan(turn, carries, sequences, bool(reverse))
        return results[len(carries) - count :]

    results = with_key(attempt)
    return start.around(results[:count]), row.around(
        [moveaxis(y, 0, axis) for y in results[count:]]
    )


def _with_arrays(value: Any) -> Any:
    """Within a tuple that `scan` takes, a plain tuple of numbers is an array too."""
    if not isinstance(value, tuple):
        return value
    return tuple_like(value, ([*x] if type(x) is tuple and _is_array([*x]) else x for x in value))


def _next_carries(start: _Nested, carry: Any) -> list[Tensor]:
    new = _nested(carry)
    if _is_flat(start) and _is_flat(new):
        # Their order is all that matters, so a named tuple may come back as a plain one.
        carry = start.nest.filled(new.leaves) if len(new.leaves) == len(start.leaves) else carry
    return _like(
        start,
        carry,
        lambda found: (
            f"ops.scan: the step turns the carry {start} into {found}. Give `init` the "
            "containers, shapes and dtypes that the step returns."
        ),
    )


def _is_flat(value: _Nested) -> bool:
    return value.nest.kind is not dict and all(x.kind is None for x in value.nest.members)


def associative_scan(combine: Callable[[Any, Any], Any], xs: Any, axis: int = 0) -> Any:
    """Every `combine(combine(x[0], x[1]), ...)` along `axis`, in a logarithmic number of steps.

    `combine(earlier, later)` must be associative. It gets many pairs at once, along `axis`, as in
    `jax.lax.associative_scan`. `xs` is a tensor, or tuples, lists and dicts of tensors.

    >>> run(lambda: ops.associative_scan(ops.maximum, [1, 3, 2, 5]))
    array([1, 3, 3, 5])
    """
    given = _nested(xs)
    _common_length("associative_scan", given, axis)
    count = len(given.tensors)

    def flat_combine(*tensors: Tensor) -> list[Tensor]:
        earlier = _nested(given.around(tensors[:count]))
        return _like(
            earlier,
            combine(given.around(tensors[:count]), given.around(tensors[count:])),
            lambda found: (
                f"ops.associative_scan: `combine` turns two of {earlier} into {found}. Give `xs` "
                "the containers, shapes and dtypes that it returns."
            ),
        )

    run = active_run("ops.associative_scan")
    with run.drawing_from(NO_STREAM):
        return given.around(run.associative_scan(flat_combine, given.tensors, int(axis)))


def _branches_and_loops(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    def halved(state: Any) -> Any:
        return {"x": state["x"] / 2 + y, "turns": state["turns"] + 1}

    limit = (x > 0).sum()
    last = while_loop(lambda state: state["turns"] < limit, halved, {"x": x, "turns": 0}, 3)
    return (
        cond(limit % 2 == 0, lambda a: dropout(a * y, 0.5), lambda a: -a, x),
        last["x"],
        last["turns"],
    )


def _scans(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    def after(earlier: Any, later: Any) -> Any:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    def step(carry: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        return carry / 2 + row + normal(row.shape), dropout(carry * row, 0.5)

    return associative_scan(after, (x / 4, x + y))[1], *scan(step, y, x, reverse=True)


# They are no records, but are tried as records are.
TRIALS: dict[str, Trial] = {
    "branches_and_loops": trial(_branches_and_loops, "... n", "n"),
    "scans": trial(_scans, "m n", "n"),
}
