"""Every call of TensorFlow's private functions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.autograph.impl import api
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import func_graph, op_callbacks
from tensorflow.python.ops.control_flow_ops import XLAControlFlowContext
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save_context

# Marks a function for AutoGraph to skip. `do_not_convert` wraps it too, which slows each call.
left_unconverted = api.autograph_artifact
# Forward mode differentiates a gradient function, and meanwhile keeps new tapes from recording.
with_tapes = forwardprop_util.push_forwardprop_state
unrecorded = record.stop_recording  # no tape follows what runs under it
# The module that traces the functions of `Dataset.map` and the like, which run on the CPU.
DATASET_TRACER = structured_function.__name__


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_in_control_flow() -> bool:
    """Whether a branch or a loop is being traced."""
    return getattr(current_graph(), "is_control_flow_graph", False)


def is_inside(graph: tf.Graph | None) -> bool:
    """Whether ops go to this graph, or to a branch or a loop in it. None is eager mode."""
    own = current_graph()
    while own is not None and own is not graph and getattr(own, "is_control_flow_graph", False):
        own = own.outer_graph
    return own is graph


def callers_device() -> str:
    """What `tf.device` asks for outside the function that is being traced, or ""."""
    return context.context().device_name or ""


def host_view(tensor: tf.Tensor) -> Any:
    """What `numpy()` would copy."""
    return tensor._numpy()


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether forward mode follows any of them."""
    return bool(forwardprop_util.pack_tangents([*tensors]).tangents)


def is_in_forward_mode() -> bool:
    """Whether a `ForwardAccumulator` is open."""
    return bool(forwardprop_util.pack_tangents([]).indices)


def may_be_differentiated() -> bool:
    """A tape may yet be put around a traced function, or around a second pass."""
    return not tf.executing_eagerly() or record.could_possibly_record() or bool(recomputed_passes())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape that is now recording follows it."""
    return bool(record.should_record_backprop([tensor]))


def traces_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether it follows them through a graph, where it ignores `tf.custom_gradient`."""
    return not tf.executing_eagerly() and has_tangents(tensors)


class Pass(NamedTuple):
    """One run of the function of `tf.recompute_grad`."""

    call: Any  # the same object in both passes, and in no other call
    tape: Any  # None in the first pass
    is_outside_trace: bool  # a function has begun to be traced since


def recomputed_passes() -> list[Pass]:
    """Those on the call stack from the innermost on, as far as one that is a second pass."""
    passes, is_outside_trace = [], False
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        name = frame.f_code.co_qualname
        if name == "func_graph_from_py_func":
            is_outside_trace = True
        elif name == "recompute_grad.<locals>.inner":
            passes.append(Pass(frame.f_locals["kwargs"], None, is_outside_trace))
        elif name.endswith("grad_wrapper.<locals>.inner_recompute_grad"):
            return [*passes, Pass(frame.f_locals["kwargs"], frame.f_locals["t"], is_outside_trace)]
    return passes


@left_unconverted
def before_each_call(check: Callable[[], None]) -> None:
    """Runs `check` at each call of the functions being traced, and of those that call them."""

    def no_tensors() -> list[Any]:
        check()
        before_each_call(check)
        return []

    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, func_graph.FuncGraph):
        captures = graph.function_captures
        if check not in captures.by_ref_external:
            # With no placeholder, not even an empty one: that would count as an input.
            captures.by_ref_external[check] = no_tensors
            captures.by_ref_tracetype[check] = trace_type.from_value([])
        graph = graph.outer_graph


def when_vectorized(op: tf.Operation, convert: Callable[..., Sequence[Any]]) -> None:
    """Has `tf.vectorized_map` call `convert(inputs, count)` in place of its own rule for `op`.

    The inputs and the outputs are pairs of a tensor, and whether it has the mapped axis.
    """

    def converter(given: Any) -> list[Any]:
        inputs = [(x.t, x.is_stacked) for x in given.inputs]
        return [pfor.wrap(*y) for y in convert(inputs, given.pfor.loop_len_vector[0])]

    op.pfor_converter = converter


def set_graph_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    """For a tape around the traced function. One inside it takes the op's usual gradient."""
    op._gradient_function = gradient


def captures_of(graph: Any) -> list[tf.Tensor]:
    """What a traced function uses from outside. A variable appears as its handle."""
    return [*graph.external_captures]


def captured(x: tf.Tensor) -> tf.Tensor:
    """What stands for a tensor from outside in the function being traced."""
    return tf.compat.v1.get_default_graph().capture(x)


def is_saving() -> bool:
    """Whether `tf.saved_model.save` is tracing."""
    return bool(save_context.in_save_context())


def is_compiling() -> bool:
    """Whether the function being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def jacobi_svd(a: tf.Tensor, epsilon: float) -> Sequence[tf.Tensor]:
    """XLA's `svd`, which `tf.linalg` always stops at 1e-6. The matrix must not be wide."""
    from tensorflow.compiler.tf2xla.python import xla

    (s, u, v), (*batch, rows, columns) = xla.svd(a, 100, epsilon), a.shape
    s, u = tf.ensure_shape(s, [*batch, columns]), tf.ensure_shape(u, [*batch, rows, rows])
    return s, u[..., :columns], tf.ensure_shape(v, [*batch, columns, columns])


def written_at(stack: tf.Tensor, at: Any, rows: tf.Tensor) -> tf.Tensor:
    """With these rows from `at` on. Only XLA has this op."""
    from tensorflow.compiler.tf2xla.python import xla

    starts = tf.convert_to_tensor([at, *[0] * (stack.shape.rank - 1)], tf.int64)
    return xla.dynamic_update_slice(stack, rows, starts)


def compiled_graph() -> tf.Graph | None:
    """The outermost function that is being traced for XLA, around the current graph."""
    whole, graph = None, tf.compat.v1.get_default_graph()
    while is_being_traced(graph) and GraphOrParentsInXlaContext(graph.outer_graph):
        whole, graph = graph, graph.outer_graph
    return whole


@contextmanager
def tracing_for_xla() -> Iterator[None]:
    """For the backward pass of a compiled function, which may be traced after the call."""
    caller = tf.compat.v1.get_default_graph().outer_graph
    before = caller._get_control_flow_context()
    caller._set_control_flow_context(XLAControlFlowContext())
    try:
        yield
    finally:
        caller._set_control_flow_context(before)


def is_being_traced(graph: Any) -> bool:
    return isinstance(graph, func_graph.FuncGraph) and not graph.outputs


def call_stablehlo(text: str, inputs: Sequence[Any], outputs: Sequence[tf.TensorSpec]) -> Any:
    """TensorFlow's own custom call cannot let an output share an operand's memory."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    return xla.call_module(
        inputs,
        version=9,
        module=stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version()),
        Tout=[each.dtype for each in outputs],
        Sout=[each.shape for each in outputs],
        platforms=["CUDA"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )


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
