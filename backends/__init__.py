"""Turns a spec into a native model of PyTorch, JAX or TensorFlow, or into the NumPy reference."""

from isolayer.backends.checkpoints.errors import CheckpointError
from isolayer.backends.checkpoints.loader import load
from isolayer.backends.checkpoints.writer import save
from isolayer.backends.live.gradient_report import explain_gradients
from isolayer.backends.live.pruning import prune, regrow
from isolayer.backends.lowering import lower, native
from isolayer.backends.runtime.models import cast, move, state, trainable_filter
from isolayer.backends.wrappers import wrap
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
