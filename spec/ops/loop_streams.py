"""Random numbers inside a branch or a loop, which must stay a pure function.

The layer draws a key before it starts. Each draw inside is then a hash of that key and of a count
of draws, which the loop carries. So a backward pass that runs the loop again gets the same numbers.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.record import Op, as_tensor, everywhere
from isolayer.spec.tensor import Tensor

_Flat: TypeAlias = Callable[..., Sequence[Tensor]]

KEY = Op(
    "random.key",
    {},
    lambda: TensorType((2,), dtypes.INT),
    lambda uniform: uniform((2,)) / streams.UNIT,
    (),
    everywhere("iso.next_key(LAYER)"),
    draws=True,
    is_listed=False,  # the trials of the loops use it
)


class _NeedsKey(BaseException):
    """Starts a branch or a loop again, now that it is known to draw."""


class LoopStream:
    """Where the draws of one turn come from. With no key yet, it only notices the first."""

    def __init__(self, key: Tensor | None, count: Tensor | None) -> None:
        self.key, self.count = key, count

    def draw(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        if self.key is None or self.count is None:
            raise _NeedsKey
        run = self.key.run
        run.suggest_name(self.count, "draws")
        drawn = run.apply(_keyed(op), [*operands, self.key, self.count], attributes, result)
        self.count = self.count + 1
        return drawn


class _NoStream(LoopStream):
    def draw(self, *call: Any) -> NoReturn:
        raise SpecError(
            "a kernel, a function with its own gradient, the condition of a while_loop and the "
            "`combine` of an associative_scan cannot draw random numbers. Draw them outside, and "
            "pass them in."
        )


NO_STREAM = _NoStream(None, None)


@functools.cache
def _keyed(op: Op) -> Op:
    """A random op as a pure one, whose last operands are the key and the count."""

    def at_position(function: Callable[..., Array], *arrays: Array, **attributes: Any) -> Array:
        *primals, key, count = arrays
        uniform = functools.partial(streams.uniform, np.append(key, count))
        return function(*primals, **attributes, uniform=uniform)

    pullbacks = [each and functools.partial(at_position, each) for each in op.pullbacks]
    stream = "iso.stream_at(key, count)"
    return dataclasses.replace(
        op,
        operands={**op.operands, "key": "int", "count": "int"},
        numpy=functools.partial(at_position, op.numpy),
        pullbacks=(*pullbacks, None, None),
        spellings={name: str(code).replace("LAYER", stream) for name, code in op.spellings.items()},
        draws=False,
        is_listed=False,
    )


def with_key(attempt: Callable[[Tensor | None], list[Tensor]]) -> list[Tensor]:
    """`attempt(None)`, or if that comes to a draw, `attempt(key)`."""
    try:
        return attempt(None)
    except _NeedsKey:
        pass
    key = KEY()
    return attempt(key)


def drawing_branch(branch: _Flat, key: Tensor | None) -> _Flat:
    def flat() -> Sequence[Tensor]:
        stream = LoopStream(key, None if key is None else as_tensor(0))
        with active_run("ops.cond").drawing_from(stream):
            return branch()

    return flat


def first_count(key: Tensor | None) -> list[Tensor]:
    """What a loop carries in front of its own state."""
    return [] if key is None else [as_tensor(0)]


def drawing_step(step: _Flat, key: Tensor | None) -> _Flat:
    """It takes and gives the count of draws first, if there is a key."""

    def flat(*tensors: Tensor) -> Sequence[Tensor]:
        draws = None if key is None else tensors[0]
        with active_run("A loop").drawing_from(stream := LoopStream(key, draws)):
            results = step(*tensors[key is not None :])
        return results if stream.count is None else [stream.count, *results]

    return flat
