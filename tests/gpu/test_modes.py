"""The kernels under each framework's compilers, graphs, streams and lower precisions."""

import contextlib

import card
import numpy as np
import pytest
from frameworks import each_framework, gradients, run, to_numpy
from installed import jax, tf, torch
from kernel_uses import USES, X, assert_close

from isolayer.backends import lower
from isolayer.backends.runtime import recipes
from isolayer.backends.runtime.dispatch import KernelWarning
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Dense, NearestNeighbors
from isolayer.spec import ops

FUNCTIONS = {name: function for name, (function, _) in USES.items()}
FUNCTIONS["top-k"] = lambda x: ops.keep_top_k(x, 3)
each_kernel = pytest.mark.parametrize("name", FUNCTIONS)
pytestmark = [
    pytest.mark.usefixtures("gpu_route"),
    pytest.mark.filterwarnings("error::isolayer.backends.runtime.dispatch.KernelWarning"),
]


def on_card(spec, backend, kernels="require"):
    model = lower(spec, backend, kernels=kernels)
    return model.to(card.torch_device()) if backend == "torch" else model


def models(name, backend, kernels="require"):
    return [on_card(as_layer(FUNCTIONS[name], "5 33"), backend, mode) for mode in (kernels, "off")]


def tensor(x=X):
    return torch.tensor(x, device=card.torch_device(), requires_grad=True)


def step(model, x):
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), x)


def on_host(tensors):
    return [y.float().cpu() for y in tensors]


@each_kernel
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(name, mode):
    fast, plain = models(name, "torch")
    torch.compiler.reset()
    compiled = torch.compile(fast, fullgraph=True, mode=mode)
    for x in (X, -X, X[::-1].copy(), 2 * X):  # the second mode warms up, records, and then replays
        assert_close(on_host(step(compiled, tensor(x))), on_host(step(plain, tensor(x))))


@contextlib.contextmanager
def side_stream():
    if card.MODE == "rehearsal":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(function):
    """A function that replays it as a CUDA graph, and gives its results."""
    if card.MODE == "rehearsal":
        return function
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function()
    return lambda: graph.replay() or results


@each_kernel
def test_a_cuda_graph_replays_both_passes_on_new_values(name):
    (fast, plain), x = models(name, "torch"), tensor()
    with side_stream():
        step(fast, tensor())
    replay = captured(lambda: step(fast, x))
    x.detach().neg_()
    assert_close(on_host(replay()), on_host(step(plain, tensor(-X))))


def test_a_cuda_graph_holds_the_plain_search_for_neighbours_in_tiles():
    model = on_card(NearestNeighbors(4), "torch", "off")
    points = torch.rand(1500, 3, device=card.torch_device())
    with side_stream():
        model(points)
    replay = captured(lambda: model(points))
    points.copy_(points.flip(0))
    assert torch.equal(replay()[1], model(points)[1])


def test_a_first_use_during_a_capture_warns_and_takes_the_plain_form(first_use):
    (fast, plain), x = models("top-k", "torch", "auto"), tensor().detach()
    expected = plain(x)
    warning = pytest.warns(KernelWarning, match="before the capture")
    with warning if card.MODE == "real" else contextlib.nullcontext():
        replay = captured(lambda: fast(x))
    assert torch.equal(replay(), expected)


@each_kernel
def test_a_kernel_waits_for_the_work_before_it_in_a_side_stream(name):
    (fast, plain), size = models(name, "torch"), 8192 if card.MODE == "real" else 8
    step(fast, tensor())  # so that no compiling hides a race
    x, values, slow = tensor(0 * X), tensor(), torch.ones(size, size, device=card.torch_device())
    with side_stream():
        for _ in range(5):
            slow @ slow
        x.detach().copy_(values.detach())
        found = step(fast, x)
    assert_close(on_host(found), on_host(step(plain, values)))


@each_kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_changes_nothing_between_kernel_and_plain_form(name, dtype):
    def under_autocast(model, x):
        with torch.autocast(card.torch_device(), getattr(torch, dtype)):
            y = model(x)
        return y.detach(), *torch.autograd.grad(y.float().sin().sum(), x)

    found, expected = (under_autocast(model, tensor()) for model in models(name, "torch", "auto"))
    assert found[0].dtype == expected[0].dtype
    assert_close(on_host(found), on_host(expected))


@contextlib.contextmanager
def tf32(backend):
    def allow(is_allowed):
        if backend == "jax":  # for every thread, since a first use has its own
            jax.config.update("jax_default_matmul_precision", "high" if is_allowed else "highest")
        elif backend == "torch":
            torch.set_float32_matmul_precision("high" if is_allowed else "highest")
        else:
            tf.config.experimental.enable_tensor_float_32_execution(is_allowed)

    allow(True)
    try:
        yield
    finally:
        allow(False)


@each_framework
def test_tf32_costs_a_product_about_three_digits(backend):
    spec, x = Dense(1024, 1024), np.random.default_rng(0).standard_normal((256, 1024), np.float32)
    expected = lower(spec, "numpy")(x)

    def error():
        return np.abs(run(on_card(spec, backend), x) - expected).max() / np.abs(expected).max()

    exact = error()
    with tf32(backend):
        rough = error()
    print(
        f"{backend}: the largest error is {exact:.1e} of the largest entry, and {rough:.1e} in TF32"
    )
    assert exact < 1e-5
    assert rough < 5e-3


@each_framework
@each_kernel
def test_tf32_changes_no_kernel_nor_its_check_on_first_use(backend, name, first_use):
    recipes._load.cache_clear()
    fast, plain = models(name, backend)
    with tf32(backend):
        found = run(fast, X)
    assert_close(found, run(plain, X))


@each_framework
def test_tf32_changes_no_neighbour_of_the_plain_form(backend):
    points = np.random.default_rng(0).integers(0, 2**12, (1500, 3)).astype(np.float32) // 2
    spec = NearestNeighbors(4)
    with tf32(backend):
        found = run(on_card(spec, backend, "off"), points)
    np.testing.assert_array_equal(found[1], lower(spec, "numpy")(points)[1])


@each_kernel
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_jit_and_tf_function(name, backend):
    fast, plain = models(name, backend)
    upstream = np.random.default_rng(1).normal(size=run(plain, X).shape)
    assert_close(gradients(fast, X, upstream, compiler=True), gradients(plain, X, upstream))


@each_kernel
def test_jit_of_vmap_of_grad(name):
    def slopes(model):
        slope = jax.grad(lambda x: jax.numpy.sin(model(x)).sum())
        return jax.jit(jax.vmap(slope))(np.stack([X, -X]))

    assert_close(*map(slopes, models(name, "jax")))


@each_kernel
def test_tensorflow_under_xla_and_off_the_gpu(name, tmp_path):
    fast, plain = models(name, "tensorflow", "auto")
    from isolayer.backends.tensorflow.bridge import _runs_on_gpu

    assert tf.function(_runs_on_gpu)()
    signature = [tf.TensorSpec(X.shape)]
    fast.serve = tf.function(fast.forward, signature)
    tf.saved_model.save(fast, str(tmp_path))
    found = [fast.serve(X)]
    if card.MODE == "real":  # XLA cannot call the interpreter
        found.append(tf.function(fast.forward, jit_compile=True)(X))
    with tf.device("CPU:0"):
        found += [fast.serve(X), tf.saved_model.load(str(tmp_path)).serve(X)]
    found += tf.data.Dataset.from_tensors(X).map(lambda x: fast(x))
    assert_close([to_numpy(fast, y) for y in found], [run(plain, X)] * len(found))
