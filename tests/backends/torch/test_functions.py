import numpy as np
import pytest
import torch
from installed import onnxruntime
from rows import awkward

from isolayer import layers, lower
from isolayer.backends.torch import functions, private
from isolayer.spec.ops.sorting import ARGSORT


def test_any_device_but_the_cpu_sorts_integers():
    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "sort" in str(op):
                sorted_dtypes.append(args[0].dtype)
            return op(*args, **(kwargs or {}))

    sorted_dtypes, x = [], torch.empty(5000, dtype=torch.float64, device="meta")
    with Watching():
        functions.argsort(x, 0)
        functions.top_indices(x, 3)
    assert sorted_dtypes == [torch.int64] * 2


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_those_integers_are_in_the_order_of_every_backend(dtype, descending):
    x = awkward((2, 5000), dtype)
    found = functions.argsort(functions._ranks(torch.tensor(x)), -1, descending)
    np.testing.assert_array_equal(found, ARGSORT.numpy(x.astype(float), -1, descending))


@pytest.mark.slow
def test_onnx_runtime_loses_no_term_of_a_scatter_on_several_threads(tmp_path):
    model, file = lower(layers.GraphConv(4, 8), "torch", kernels="off").eval(), tmp_path / "m.onnx"
    rng = np.random.default_rng(0)
    x, edges = rng.normal(size=(50, 4)).astype(np.float32), rng.integers(50, size=(2, 100_000))
    example = torch.tensor(x[:9]), torch.tensor(edges[:, :7])
    sizes = [{0: "nodes"}, {1: "n_edges"}]
    exported = torch.onnx.export(model, example, file, dynamic_shapes=sizes, verbose=False)
    assert "ScatterND" not in {node.op_type for node in exported.model.graph}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    [y] = onnxruntime.InferenceSession(file, options).run(None, {"x": x, "edges": edges})
    np.testing.assert_allclose(y, model(x, edges).detach(), 0, 1e-5)
