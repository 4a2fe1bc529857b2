"""How generated JAX code is spelled."""

from isolayer.backends.codegen.dialect import Dialect

DIALECT = Dialect(
    backend="jax",
    framework="JAX",
    imports={"jax": "import jax", "jnp": "import jax.numpy as jnp"},
    reserved=frozenset({"apply", "bind", "params", "training", "_is_scratch"}),
    tensor_type="jax.Array",
    named_dtype="jnp.{}",
    float64_dtype="iso.float64()",
    int_dtype="int",
    wide_dtype="jnp.promote_types(dtype, jnp.float32)",
    scalar="jnp.asarray(number, DTYPE)",
    array="jnp.asarray(values, DTYPE)",
    size_as_scalar="jnp.asarray(number, DTYPE)",
    read_float_buffer="iso.frozen(field, path)",
    assign="field = jax.lax.stop_gradient(value)",
    stateful_decorator="@iso.stateful",
)
