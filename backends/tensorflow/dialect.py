"""How generated TensorFlow code is spelled."""

from isolayer.backends.codegen.dialect import Dialect

_MODULE_ATTRIBUTES = """
    name name_scope non_trainable_variables submodules trainable_variables variables
    with_name_scope _flatten _name _name_scope
"""

DIALECT = Dialect(
    backend="tensorflow",
    framework="TensorFlow",
    imports={"tf": "import tensorflow as tf"},
    reserved=frozenset(_MODULE_ATTRIBUTES.split()),
    tensor_type="tf.Tensor",
    named_dtype="tf.{}",
    int_dtype="tf.int64",
    wide_dtype="iso.at_least_float32(dtype)",
    scalar="tf.constant(number, DTYPE)",
    array="tf.constant(values, DTYPE)",
    size_as_scalar="tf.cast(number, DTYPE)",
    size_as_operand="tf.cast(number, DTYPE)",
    shape="iso.shape(x)",
    rank="x.shape.rank",
    trainable="tf.Variable({array}, name={name})",
    buffer="iso.buffer({array}, name={name})",
    # Under a tape, a tf.function would compute the gradient of every variable that it reads.
    read_frozen="tf.stop_gradient(field)",
    snapshot="iso.snapshot(field)",
    read_as_result="tf.identity(field)",
    assign="iso.assign(field, value)",
    writes_in_place=True,
    records_only_what_runs=True,
    mode_is_argument=True,
)
