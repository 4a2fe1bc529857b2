"""Launches a schedule from TensorFlow, through XLA's PTX call in a module of StableHLO."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.kernels.machinery import ptx
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.schedule import Schedule

_MODULE = """
module @launch {{
  func.func public @main({parameters}) -> ({outputs}) {{
    %results:{count} = stablehlo.custom_call @"{target}"({operands}) {{
      api_version = 4 : i32, backend_config = {{{config}}}, output_operand_aliases = [{aliases}],
      operand_layouts = [{operand_layouts}], result_layouts = [{result_layouts}]
    }} : ({inputs}) -> ({outputs})
    return {results} : {outputs}
  }}
}}
"""
_ALIAS = (
    "#stablehlo.output_operand_alias<output_tuple_indices = [{}], operand_index = {}, "
    "operand_tuple_indices = []>"
)


def launcher(schedule: Schedule, architecture: int) -> Callable[..., Sequence[tf.Tensor]]:
    """From the inputs to the outputs."""
    calls = ptx.xla_calls(schedule, architecture)  # out here, an error is still the compiler's own

    def run(call: ptx.XlaCall, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        outputs = [tf.TensorSpec(*output) for output in call.outputs]
        return private.call_stablehlo(_module(call), operands, outputs)

    def launch(*arrays: tf.Tensor) -> Sequence[tf.Tensor]:
        return ptx.through_xla(schedule, calls, arrays, run, tf.zeros, tf.cast)

    return tf.function(launch, jit_compile=True, autograph=False)


def _module(call: ptx.XlaCall) -> str:
    config = [f"{name} = {_string(text)}" for name, text in call.texts.items()]
    config += [f"{name} = {number} : i32" for name, number in call.numbers.items()]
    names, count = [f"%operand{at}" for at in range(len(call.operands))], len(call.outputs)
    parts = {
        "parameters": (f"{name}: {_type(x)}" for name, x in zip(names, call.operands, strict=True)),
        "operands": names,
        "inputs": map(_type, call.operands),
        "outputs": map(_type, call.outputs),
        "results": (f"%results#{at}" for at in range(count)),
        "config": config,
        "aliases": (_ALIAS.format(y if count > 1 else "", x) for x, y in call.aliases.items()),
        "operand_layouts": map(_row_major, call.operands),
        "result_layouts": map(_row_major, call.outputs),
    }
    joined = {name: ", ".join(items) for name, items in parts.items()}
    return _MODULE.format(target=call.target, count=count, **joined)


def _type(layout: Layout) -> str:
    element = layout.dtype.replace("float", "f").replace("int", "i").replace("bool", "i1")
    return f"tensor<{'x'.join([*map(str, layout.shape), element])}>"


def _row_major(layout: Layout) -> str:
    order = str([*reversed(range(layout.ndim))]) if layout.shape else ""
    return f"dense<{order}> : tensor<{layout.ndim}xindex>"


def _string(text: str) -> str:
    escaped = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'
