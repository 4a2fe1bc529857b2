"""Every call of TensorFlow's private functions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.saved_model import save_context

# Marks a function for AutoGraph to skip. `do_not_convert` wraps it too, which slows each call.
left_unconverted = api.autograph_artifact


def is_saving() -> bool:
    """Whether `tf.saved_model.save` is tracing."""
    return bool(save_context.in_save_context())


def is_compiling() -> bool:
    """Whether the function being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def custom_call(target: str, inputs: Sequence[Any], outputs: Sequence[Any], config: str) -> Any:
    from tensorflow.compiler.tf2xla.python import xla

    return xla.custom_call_v2(target, inputs, outputs, backend_config=config)
