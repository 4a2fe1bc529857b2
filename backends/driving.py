"""What each backend's `driver` module takes and gives. The conformance suite uses nothing else.

A driver has `prepare()`, called before the framework starts; `second_device()`, a context that
gives a device and its description; `device_of(array)`; `write(model, arrays)`, which stores arrays
by path exactly as they are; and `differentiate(model, invocation, device=None)`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEARNING_RATE = 0.125
WEIGHT_DECAY = 0.5


@dataclass(frozen=True)
class Invocation:
    """A call, and a loss: the sum of each float output times its upstream gradient."""

    method: str
    training: bool
    arguments: Mapping[str, Any]  # arrays, ints and Nones
    upstream: Sequence[NDArray[Any] | None]

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}

    def float_names(self) -> list[str]:
        return [name for name, x in self.arrays().items() if x.dtype.kind == "f"]


@dataclass(frozen=True)
class Outcome:
    """The framework's own arrays. A gradient that it did not compute is None."""

    outputs: Sequence[Any]
    input_gradients: Mapping[str, Any]
    field_gradients: Mapping[str, Any]
    step: Callable[[], Any]  # one step of SGD with weight decay; gives the model after it


def as_outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def weighted_sum(outputs: Sequence[Any], upstream: Sequence[Any], total: Callable[..., Any]) -> Any:
    return sum(total(y * g) for y, g in zip(outputs, upstream, strict=True) if g is not None)
