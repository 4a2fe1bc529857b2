"""`Case`: one call of a model, with the values of its fields."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from isolayer.conformance.cases.shapes import Shapes
from isolayer.spec.ir.shapes import show


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs and weights of one call, to give to `check(cases=...)` or read from a failure.

    `arguments` go by name, and `fields` by path; a field that is left out has its initial value.
    The arrays of a nest may also go by path, such as `state.0`, as they do in a drawn case.
    `layout` is "contiguous", "transposed", "gapped" or "broadcast", and sets the arrays' strides.
    `seed` draws the upstream gradients, and `loss_scale` multiplies them; with 0, no gradient is
    judged.

    >>> import numpy as np
    >>> from isolayer.conformance import Case
    >>> print(Case({"x": np.zeros((2, 4), np.float32)}, training=True, fields={"bias": [1, 2]}))
    forward(x=float32[2, 4], training=True)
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
        if self.training:
            shown.append("training=True")
        return f"{self.method}({', '.join(shown)}){strides}{scale}"


def is_empty(case: Case) -> bool:
    """Whether an argument has no entries. Such a case can fail, but is no evidence of a pass."""
    return any(isinstance(x, np.ndarray) and not x.size for x in case.arguments.values())


def shapes_of(case: Case) -> Shapes:
    given = ((name, x) for name, x in case.arguments.items() if not isinstance(x, bool))
    return {name: () if isinstance(x, float) else getattr(x, "shape", x) for name, x in given}
