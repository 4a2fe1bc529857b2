"""How NNX's gradients come, and how they get lost."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import Model

WANTED = "the state from nnx.grad(loss)(model)"


def by_path(model: Model, trainables: Mapping[str, Place], grads: object) -> dict[str, Any] | None:
    if not isinstance(grads, nnx.State):
        return dict(grads) if isinstance(grads, Mapping) else None
    # NNX may reach a shared layer by another path than its first.
    variables, found = dict(nnx.to_flat_state(nnx.state(model))), nnx.to_flat_state(grads)
    by_identity = {id(variables.get(path)): each for path, each in found}
    return {path: by_identity.get(id(place.array)) for path, place in trainables.items()}


def cause(array: object, kind: str, is_total: bool, usual: str) -> str:
    if kind == "zero" and is_total:
        return f"the loss is a closure over the model, and ignores its argument. If not: {usual}"
    return usual
