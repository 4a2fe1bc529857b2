"""Turns a spec into a native model of PyTorch, JAX or TensorFlow, or into the NumPy reference."""

from isolayer.backends.checkpoints.errors import CheckpointError
from isolayer.backends.checkpoints.restoring import load
from isolayer.backends.checkpoints.saving import save
from isolayer.backends.explaining import explain_gradients
from isolayer.backends.lowering import lower, native
from isolayer.backends.models import cast, move, state, trainable_filter
from isolayer.backends.pruning import prune, regrow
from isolayer.backends.wrapping import wrap
from isolayer.spec.errors import ModelWarning

__all__ = [
    "CheckpointError",
    "ModelWarning",
    "cast",
    "explain_gradients",
    "load",
    "lower",
    "move",
    "native",
    "prune",
    "regrow",
    "save",
    "state",
    "trainable_filter",
    "wrap",
]
