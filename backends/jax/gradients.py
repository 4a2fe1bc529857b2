"""How JAX's gradients come, and how they get lost."""

from collections.abc import Mapping
from typing import Any

from isolayer.backends.jax.module import Module
from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import Model

WANTED = "the dict from jax.grad(lambda p: loss(model.bind(p)))(model.params())"


def by_path(model: Model, trainables: Mapping[str, Place], grads: object) -> dict[str, Any] | None:
    if isinstance(grads, Module):
        return grads.params()
    return dict(grads) if isinstance(grads, Mapping) else None


def cause(array: object, kind: str, is_total: bool, usual: str) -> str:
    if kind == "missing":
        return "it is not among the params that were differentiated. Start from model.params()"
    if is_total:
        return (
            "the loss is a closure over the model, and ignores its argument. Call "
            f"model.bind(params) inside it, and use the model that bind returns. If you do: {usual}"
        )
    return f"{usual}; or your loss calls a layer of the old model, and not of what bind returned"
