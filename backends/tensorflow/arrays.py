"""Tensors to and from NumPy, their sizes, and the checks on a generated method's arguments."""

import re
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from isolayer.backends.runtime import arguments
from isolayer.backends.runtime.edits import check_containers, descendants_float, find
from isolayer.backends.runtime.setup import Model, dtype_name, rounded
from isolayer.backends.tensorflow import private
from isolayer.spec.ir.entries import Entries
from isolayer.spec.ir.values import Array

# This package has no Python control flow on tensors, so AutoGraph would only slow tracing down.
unconverted = tf.autograph.experimental.do_not_convert
Size: TypeAlias = tf.Tensor | int  # a tensor where it is unknown while tracing


@unconverted
def shape(x: tf.Tensor) -> list[Size]:
    """Each size as an int where it is known while tracing, and as a tensor where it is not."""
    known = x.shape.as_list()
    if None not in known:
        return known
    actual = tf.shape(x, out_type=tf.int64)
    return [actual[axis] if size is None else size for axis, size in enumerate(known)]


def to_numpy(array: tf.Tensor) -> Array:
    # NumPy's own conversion fails on a bfloat16 scalar.
    return np.asarray(array if array.shape.rank else array.numpy())


def adopted(array: Array) -> tf.Tensor:
    """For aligned memory. TensorFlow would copy a NumPy array, but takes over DLPack's."""
    if array.dtype.name == "bfloat16":  # NumPy cannot export it
        return tf.bitcast(adopted(array.view("uint16")), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def model_dtype(layer: Model) -> tf.DType:
    return tf.as_dtype(layer._manifest.dtype)


@private.left_unconverted
def dtype_of(layer: Model, owner: str, name: str) -> tf.DType:
    """The model's float, by a descendant's field if that is still there."""
    found = descendants_float(find(layer, owner), name)
    return model_dtype(layer) if found is None else found


@private.left_unconverted
def accept(
    layer: Model,
    name: str,
    x: Any,
    shape: Entries,
    dtype: object,
    sizes: dict[str, Any] | None = None,
) -> tf.Tensor:
    """Checks a tensor, or converts an array. `dtype` is TensorFlow's, or int, bool or any float."""
    if layer._manifest.containers:
        check_containers(layer)
    if isinstance(x, tf.Tensor):
        if x.dtype is not dtype:
            x = _in_dtype(layer, name, x, dtype)
    elif tf.is_tensor(x):
        x = _in_dtype(layer, name, tf.convert_to_tensor(x), dtype)
    else:
        array = arguments.foreign_array(layer, name, x, dtype)
        x = tf.constant(rounded(array, dtype_name(model_dtype(layer) if dtype is float else dtype)))
    known = x.shape
    if known.rank is None:
        arguments.refuse(
            layer,
            f"{name} has an unknown number of axes. Give its TensorSpec a shape such as [None, 8].",
        )
    arguments.check_shape(layer, name, tuple(known.as_list()), shape, sizes)
    return x


def _in_dtype(layer: Model, name: str, x: tf.Tensor, dtype: object) -> tf.Tensor:
    if dtype is int and x.dtype == tf.uint64:
        x = tf.bitcast(x, tf.int64)
        problem = arguments.too_large(name, "int64")
        fits = tf.reduce_all(x >= 0)
        if tf.executing_eagerly() and not fits:
            arguments.refuse(layer, problem)
        # XLA drops the assertion, and the largest int is at least no valid index.
        with tf.control_dependencies([tf.debugging.Assert(fits, [problem])]):
            return tf.where(x >= 0, x, tf.constant(tf.int64.max, tf.int64))
    if dtype is int and x.dtype.is_integer:
        return tf.cast(x, tf.int64)
    if dtype is float:
        fits = x.dtype.is_floating
    else:
        fits = x.dtype.is_bool if dtype is bool else x.dtype is dtype
    if not fits:
        arguments.refuse_dtype(layer, name, x.dtype, dtype)
    return x


@private.left_unconverted
def accept_float(layer: Model, name: str, number: Any, dtype: Any) -> tf.Tensor:
    if layer._manifest.containers:
        check_containers(layer)
    dtype = model_dtype(layer) if dtype is float else dtype
    arguments.check_number(layer, name, number)
    if tf.is_tensor(number):
        return tf.cast(number, dtype)
    return tf.constant(rounded(arguments.foreign_array(layer, name, number, float), dtype.name))


@unconverted
def accept_size(layer: Model, name: str, size: Any) -> Any:
    check_containers(layer)
    if tf.is_tensor(size) and size.dtype.is_integer and size.shape.rank == 0:
        return int(size) if tf.executing_eagerly() else tf.cast(size, tf.int64)
    return arguments.check_size(layer, name, size)


@unconverted
def require(layer: Model, condition: object, message: str, **given: Any) -> None:
    """A limit on a size that is unknown while tracing is checked when the graph runs."""
    if tf.is_tensor(condition):
        problem = f"{arguments.subject(layer)}: {message}"
        checked = tf.debugging.Assert(condition, [problem])
        if private.is_compiling() or private.is_saving():  # a SavedModel may be compiled later
            with tf.control_dependencies([checked]):
                _require_of_xla(condition, problem)
    else:
        arguments.require(layer, condition, message, **given)


def _require_of_xla(condition: tf.Tensor, problem: str) -> None:
    """XLA drops assertions, but it knows the sizes, and refuses a slice that does not fit.

    Its error gives the op's name. Unlike a reshape, a slice lets pass what XLA cannot know.
    """
    start = 1 - tf.cast(condition, tf.int32)
    name = "_".join(["refused", *re.findall("[A-Za-z0-9]+", problem)])
    tf.debugging.Assert(True, [tf.slice([0], [start], [1], name=name)])  # or it would be pruned
