"""`Case`: one call of a model, with the values of its fields."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.ir.shapes import show

LAYOUTS = ("contiguous", "transposed", "gapped", "broadcast")


@dataclass(frozen=True, eq=False)
class Case:
    """`arguments` go by name. Any field that `fields` lacks has its initial value.

    `layout` gives arrays other strides. `seed` draws the upstream gradients, and `loss_scale`
    multiplies them; with 0, no gradient is judged.
    """

    arguments: Mapping[str, Any]
    method: str = "forward"
    training: bool = False
    # Under a mask's zeros there may be any value: it must not be read.
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    layout: str = "contiguous"
    seed: int = 0
    loss_scale: float = 1

    def __str__(self) -> str:
        shown = [
            f"{name}={x.dtype}{show(x.shape)}" if isinstance(x, np.ndarray) else f"{name}={x}"
            for name, x in self.arguments.items()
        ]
        strides = "" if self.layout == "contiguous" else f" with {self.layout} arrays"
        scale = "" if self.loss_scale in (0, 1) else f" with the loss times {self.loss_scale:g}"
        shown += ["training=True"] * self.training
        return f"{self.method}({', '.join(shown)}){strides}{scale}"


def is_empty(case: Case) -> bool:
    """Such a case can fail a check, but is no evidence that it passes."""
    return any(isinstance(x, np.ndarray) and not x.size for x in case.arguments.values())


def shapes_of(case: Case) -> dict[str, Any]:
    return {name: getattr(x, "shape", x) for name, x in case.arguments.items()}


def laid_out(array: NDArray[Any], layout: str) -> NDArray[Any]:
    """The same values. Only an array whose rows are all equal can be a broadcast."""
    if layout == "contiguous" or array.size < 2:
        return array
    if layout == "transposed":
        return np.asfortranarray(array)
    if layout == "broadcast" and (array == array[:1]).all():
        return np.broadcast_to(array[:1], array.shape)
    return np.repeat(array, 2, -1)[..., ::2]
