import numpy as np

from isolayer import layers
from isolayer.cli.bench.workloads import workloads_of
from isolayer.spec import Layer, ops, shaped


class Codec(Layer):
    @shaped("n")
    def encode(self, x):
        return ops.argmax(x, 0)

    @shaped("bool[n]", "m")
    def decode(self, flags, more=None):
        return ops.where(flags, 1.0, 0.0) + (0 if more is None else ops.sum(more))


def shown(spec, methods=(), given=None):
    return [*map(str, workloads_of({"A": spec}, methods, given or {}))]


def test_a_spec_with_no_forward_has_every_method_timed():
    assert shown(Codec(), given={"n": (5,)}) == ["A.encode(x=float[5])", "A.decode(flags=bool[5])"]


def test_an_optional_argument_is_passed_if_its_size_is_given():
    given = {"n": (5,), "m": (3,)}
    assert shown(Codec(), ["decode"], given) == ["A.decode(flags=bool[5], more=float[3])"]


def test_a_flows_methods_can_be_named():
    flow = layers.MaskedAutoregressiveFlow(2, depth=1)
    assert shown(flow) == ["A.forward(x=float[4096, 2])"]
    assert shown(flow, ["sample"], {"count": (7,)}) == ["A.sample(count=7)"]


def test_a_backward_pass_needs_a_float_at_both_ends():
    assert [x.has_gradients for x in workloads_of({"A": Codec()}, (), {})] == [False, False]


def test_indices_span_the_table_and_stay_inside_it():
    [workload] = workloads_of({"A": layers.Embedding(500, 4)}, (), {"...": (8000,)})
    indices = workload.call("float32", training=False).arrays["indices"]
    assert (indices.min(), indices.max(), workload.has_gradients) == (0, 499, True)


def test_floats_come_in_the_models_dtype_and_only_a_backward_pass_trains():
    [workload] = workloads_of({"A": layers.Dropout(0.5)}, (), {"...": ()})
    call = workload.call("bfloat16", training=True)
    assert (call.arrays["x"].dtype, call.training) == (np.dtype("bfloat16"), True)
    assert not workload.call("bfloat16", training=False).training
