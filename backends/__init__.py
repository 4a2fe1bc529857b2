"""Turns a spec into a native model of PyTorch, JAX or TensorFlow, or into the NumPy reference."""

from typing import TYPE_CHECKING

from isolayer import _exports

if TYPE_CHECKING:
    from isolayer.backends.checkpoints.errors import CheckpointError
    from isolayer.backends.checkpoints.loader import load
    from isolayer.backends.checkpoints.writer import save, state
    from isolayer.backends.live.arrays import cast, move, trainable_filter
    from isolayer.backends.live.gradient_report import explain_gradients
    from isolayer.backends.live.merging import merged_state
    from isolayer.backends.live.pruning import prune, regrow
    from isolayer.backends.lowering import lower, native
    from isolayer.backends.wrappers import wrap
    from isolayer.spec.errors import ModelWarning
else:
    __getattr__, __dir__ = _exports.lazily(
        __name__,
        {
            "isolayer.backends.checkpoints.errors": "CheckpointError",
            "isolayer.backends.checkpoints.loader": "load",
            "isolayer.backends.checkpoints.writer": "save state",
            "isolayer.backends.live.arrays": "cast move trainable_filter",
            "isolayer.backends.live.gradient_report": "explain_gradients",
            "isolayer.backends.live.merging": "merged_state",
            "isolayer.backends.live.pruning": "prune regrow",
            "isolayer.backends.lowering": "lower native",
            "isolayer.backends.wrappers": "wrap",
            "isolayer.spec.errors": "ModelWarning",
        },
    )

__all__ = [
    "CheckpointError",
    "ModelWarning",
    "cast",
    "explain_gradients",
    "load",
    "lower",
    "merged_state",
    "move",
    "native",
    "prune",
    "regrow",
    "save",
    "state",
    "trainable_filter",
    "wrap",
]
