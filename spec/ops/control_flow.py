"""`scan`: a loop whose length is known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.shapes import agree, agree_shapes
from isolayer.spec.ir.tuples import tuple_like
from isolayer.spec.ops.manipulation import moveaxis
from isolayer.spec.ops.record import as_tensor
from isolayer.spec.tensor import Tensor


def _holds_tensors(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(x, Tensor) for x in value)
    return isinstance(value, dict)


def _flatten(value: object) -> list[Tensor]:
    if value is None:
        return []
    members = value if isinstance(value, tuple) else (value,)
    if any(_holds_tensors(member) for member in members):
        raise SpecError(f"ops.scan got {value!r}. Give a tensor, or a flat tuple of tensors.")
    return [as_tensor(member) for member in members]


def _unflatten(model: object, tensors: Sequence[Tensor]) -> Any:
    handles = [tensor.handle() for tensor in tensors]
    if isinstance(model, tuple):
        return tuple_like(model, handles)
    return None if model is None else handles[0]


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
    tensor or a tuple of them; `init` and `y` may be None. With `reverse` it starts from the end,
    and each `y` still stands where its `x` does.

    >>> run(lambda: ops.scan(lambda total, x: (total + x, total), 0, [1, 2, 3]))
    (array(6), array([0, 1, 3]))
    """
    carries, sequences = _flatten(init), [moveaxis(x, axis, 0) for x in _flatten(xs)]
    if not sequences:
        raise SpecError("ops.scan has nothing to loop over. For n turns, pass ops.arange(n).")
    for x in sequences:
        lengths = sequences[0].shape[0], x.shape[0]
        agree(*lengths, "ops.scan: the sequences have lengths {} and {}.".format(*lengths))
    last_y = None

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        nonlocal last_y
        result = step(
            _unflatten(init, tensors[: len(carries)]), _unflatten(xs, tensors[len(carries) :])
        )
        if not isinstance(result, tuple) or len(result) != 2:
            raise SpecError(f"ops.scan: the step returns {result!r}. Return a pair (carry, y).")
        carry, last_y = result
        return [*_checked_carries(_flatten(carry), carries), *_flatten(last_y)]

    results = active_run("ops.scan").scan(flat_step, carries, sequences, bool(reverse))
    stacked = [moveaxis(y, 0, axis) for y in results[len(carries) :]]
    return _unflatten(init, results[: len(carries)]), _unflatten(last_y, stacked)


def _checked_carries(new: list[Tensor], old: list[Tensor]) -> list[Tensor]:
    message = (
        f"ops.scan: the step turns the carry {[x.type for x in old]} into "
        f"{[x.type for x in new]}. Give `init` the shapes and dtypes that the step returns."
    )
    if [x.dtype for x in new] != [x.dtype for x in old]:
        raise SpecError(message)
    for after, before in zip(new, old, strict=True):
        agree_shapes(after.type.shape, before.type.shape, message)
    return new
