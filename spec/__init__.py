"""Declare a layer: its fields, its shapes, and its methods written with `ops`."""

from typing import TYPE_CHECKING

from isolayer import _exports

if TYPE_CHECKING:
    from isolayer.spec import init, ops
    from isolayer.spec.editing import replace, with_masks
    from isolayer.spec.errors import GradientWarning, MethodWarning, SpecError
    from isolayer.spec.fields import Buffer, Trainable, buffer, child, static, trainable
    from isolayer.spec.fine_tuning import freeze, with_lora
    from isolayer.spec.layer import Layer
    from isolayer.spec.methods import shaped
    from isolayer.spec.tensor import Tensor
else:
    __getattr__, __dir__ = _exports.lazily(
        __name__,
        {
            "isolayer.spec": "init ops",
            "isolayer.spec.editing": "replace with_masks",
            "isolayer.spec.errors": "GradientWarning MethodWarning SpecError",
            "isolayer.spec.fields": "Buffer Trainable buffer child static trainable",
            "isolayer.spec.fine_tuning": "freeze with_lora",
            "isolayer.spec.layer": "Layer",
            "isolayer.spec.methods": "shaped",
            "isolayer.spec.tensor": "Tensor",
        },
    )

__all__ = [
    "Buffer",
    "GradientWarning",
    "Layer",
    "MethodWarning",
    "SpecError",
    "Tensor",
    "Trainable",
    "buffer",
    "child",
    "freeze",
    "init",
    "ops",
    "replace",
    "shaped",
    "static",
    "trainable",
    "with_lora",
    "with_masks",
]
