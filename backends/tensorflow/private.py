"""Every call of TensorFlow's private functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context, forwardprop_util
from tensorflow.python.framework import op_callbacks
from tensorflow.python.saved_model import save_context

# Marks a function for AutoGraph to skip. `do_not_convert` wraps it too, which slows each call.
left_unconverted = api.autograph_artifact
# Forward mode differentiates a gradient function, and meanwhile keeps new tapes from recording.
with_tapes = forwardprop_util.push_forwardprop_state
# The module that traces the functions of `Dataset.map` and the like, which run on the CPU.
DATASET_TRACER = structured_function.__name__


def callers_device() -> str:
    """What `tf.device` asks for outside the function that is being traced, or ""."""
    return context.context().device_name or ""


def host_view(tensor: tf.Tensor) -> Any:
    """What `numpy()` would copy."""
    return tensor._numpy()


def traces_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether forward mode follows them through a graph, where it ignores `tf.custom_gradient`."""
    return not tf.executing_eagerly() and bool(forwardprop_util.pack_tangents([*tensors]).tangents)


def is_saving() -> bool:
    """Whether `tf.saved_model.save` is tracing."""
    return bool(save_context.in_save_context())


def is_compiling() -> bool:
    """Whether the function being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def custom_call(target: str, inputs: Sequence[Any], outputs: Sequence[Any], config: str) -> Any:
    from tensorflow.compiler.tf2xla.python import xla

    return xla.custom_call_v2(target, inputs, outputs, backend_config=config)


@contextmanager
def recording() -> Iterator[list[Any]]:
    """Collects the results of every op that runs eagerly."""
    tensors: list[Any] = []

    def collect(*op: Any, graph: Any = None, **details: Any) -> None:
        tensors.extend(op[3] if graph is None else ())

    op_callbacks.add_op_callback(collect)
    try:
        yield tensors
    finally:
        op_callbacks.remove_op_callback(collect)
