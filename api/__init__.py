"""Declare a layer once; get native PyTorch, JAX and TensorFlow modules that agree."""

from typing import TYPE_CHECKING

from isolayer import _exports, _old_modules

if TYPE_CHECKING:
    from isolayer import layers
    from isolayer.backends import (
        cast,
        load,
        lower,
        merged_state,
        move,
        native,
        prune,
        regrow,
        save,
        state,
    )
    from isolayer.conformance import check
    from isolayer.conversions import to_masked, to_sparse
    from isolayer.spec import (
        Buffer,
        Layer,
        Tensor,
        Trainable,
        buffer,
        child,
        freeze,
        init,
        ops,
        replace,
        shaped,
        static,
        trainable,
        with_lora,
        with_masks,
    )
else:
    __getattr__, __dir__ = _exports.lazily(
        __name__,
        {
            "isolayer": "layers",
            "isolayer.backends": "cast load lower merged_state move native prune regrow save state",
            "isolayer.conformance": "check",
            "isolayer.conversions": "to_masked to_sparse",
            "isolayer.spec": "Buffer Layer Tensor Trainable "
            "buffer child freeze init ops replace shaped static trainable with_lora with_masks",
        },
    )

__all__ = [
    "Buffer",
    "Layer",
    "Tensor",
    "Trainable",
    "__version__",
    "buffer",
    "cast",
    "check",
    "child",
    "freeze",
    "init",
    "layers",
    "load",
    "lower",
    "merged_state",
    "move",
    "native",
    "ops",
    "prune",
    "regrow",
    "replace",
    "save",
    "shaped",
    "state",
    "static",
    "to_masked",
    "to_sparse",
    "trainable",
    "with_lora",
    "with_masks",
]
__version__ = "0.1.0"

_old_modules.install()
