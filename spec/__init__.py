"""Declare a layer: its fields, its shapes, and its methods written with `ops`."""

from isolayer.spec import init, ops
from isolayer.spec.errors import GradientWarning, MethodWarning, SpecError
from isolayer.spec.fields import Buffer, Trainable, buffer, child, static, trainable
from isolayer.spec.layer import Layer
from isolayer.spec.methods import shaped
from isolayer.spec.tensor import Tensor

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
    "init",
    "ops",
    "shaped",
    "static",
    "trainable",
]
