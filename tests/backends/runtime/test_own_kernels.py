"""Users' own kernels, through each bridge."""

import re

import numpy as np
import own_kernels
import pytest
from frameworks import each_framework, gradients, run, tensor
from installed import jax, jnp, tf, torch
from kernel_uses import assert_close
from own_kernels import USES, X, spec_of
from pretend_gpu import claim_gpu, interpret_launches, trust_kernels

from isolayer import lower, ops
from isolayer.backends.runtime.dispatch import KernelWarning
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels import Layout
from isolayer.kernels.machinery.ptx import XlaCall
from isolayer.spec import SpecError

each_use = pytest.mark.parametrize("name", USES)
pytestmark = pytest.mark.filterwarnings("error::isolayer.backends.runtime.dispatch.KernelWarning")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def expected_of(name):
    return gradients(lower(spec_of(name), "torch", kernels="off"), X)


@each_framework
@each_use
@pytest.mark.parametrize(
    ("kernels", "compiler"),
    [
        ("auto", "aot_eager"),
        ("interpret", None),
        slow("require", None),
        slow("interpret", "aot_eager"),
    ],
)
def test_values_and_gradients(backend, name, kernels, compiler, routes):
    model = lower(spec_of(name), backend, kernels=kernels)
    assert_close(gradients(model, X, compiler=compiler), expected_of(name))
    _, interpreted, on_cpu = USES[name]
    if (backend, name) == (
        "torch",
        "in a scan",
    ) and compiler:  # whose turns the backward pass repeats
        interpreted, on_cpu = interpreted + len(X), on_cpu + len(X)
    assert routes == (["interpret"] * interpreted if kernels == "interpret" else ["cpu"] * on_cpu)


@pytest.mark.slow
@each_use
def test_inductor(name):
    assert_close(
        gradients(lower(spec_of(name), "torch"), X, compiler="inductor"), expected_of(name)
    )


@each_framework
@pytest.mark.parametrize("name", ["several of each", *map(slow, ["elementwise", "autotuned"])])
def test_the_route_to_a_gpu(backend, name, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    interpret_launches(monkeypatch)
    model = lower(as_layer(USES[name][0], "5 19"), backend, kernels="require")
    assert_close(gradients(model, X), expected_of(name))


def test_xla_zeroes_a_sum_and_passes_scratch_memory_on(monkeypatch):
    claim_gpu(monkeypatch)
    trust_kernels(monkeypatch)
    spec = as_layer(USES["several of each"][0], "6 19")
    models = {name: lower(spec, name, kernels="require") for name in ("jax", "tensorflow")}
    step = jax.jit(jax.grad(lambda x: models["jax"](x).sum()))
    text = step.trace(jnp.ones((6, 19))).lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if f"@{XlaCall.target}" in line]
    assert [each.count("output_operand_alias<") for each in calls] == [0, 1, 1]

    @tf.function(jit_compile=True, autograph=False)
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = models["tensorflow"](x)
        return tape.gradient(y, x)

    text = slope.experimental_get_compiler_ir(tf.ones((6, 19)))(stage="hlo")
    calls = [line for line in text.splitlines() if XlaCall.target in line]
    assert sorted("output_to_operand_aliasing" in each for each in calls) == [False, True, True]
    [summing] = [each for each in calls if "run_spread" in each]
    assert re.search(r"= \(f32\[6,19\]\S* f32\[19\]", summing)


@each_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kernels", ["require", "interpret"])
def test_sixteen_bit_floats(backend, dtype, kernels):
    found = run(lower(spec_of("elementwise"), backend, dtype=dtype, kernels=kernels), X)
    assert found.dtype.name == dtype
    np.testing.assert_allclose(found.astype(float), expected_of("elementwise")[0], 0.03, 0.01)


def test_a_dtype_that_it_does_not_take(routes):
    assert lower(spec_of("elementwise"), "torch", dtype="float64")(X).dtype == torch.float64
    assert not routes
    with pytest.raises(SpecError, match="swiglu kernel: it does not take float64"):
        lower(spec_of("elementwise"), "torch", dtype="float64", kernels="require")(X)


def test_under_autocast_its_result_has_the_plain_forms_dtype(routes):
    spec = as_layer(lambda x: own_kernels.swiglu(x @ x.T, x[:, :5]), "5 19")
    with torch.autocast("cpu"):
        fast, plain = (lower(spec, "torch", kernels=mode)(X) for mode in ("require", "off"))
    torch.testing.assert_close(fast, plain)
    assert routes == ["cpu"]


@pytest.mark.parametrize("name", ["elementwise", "several of each"])
def test_other_derivatives_and_maps(name):
    def in_torch(f, x=torch.tensor(X)):  # noqa: B008
        [slope] = torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)
        tangent = torch.func.jvp(f, (x,), (x.flip(0),))[1]
        mapped = torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.stack([x, -x]))
        return torch.autograd.grad(slope.sin().sum(), x)[0], tangent, mapped

    def in_jax(f):
        slope = jax.grad(lambda x: f(x).sum())
        twice, tangent = (
            jax.grad(lambda x: jnp.sin(slope(x)).sum())(X),
            jax.jvp(f, (X,), (X[::-1],)),
        )
        return twice, tangent[1], jax.vmap(slope)(jnp.stack([X, -X]))

    def in_tensorflow(f, x=tf.constant(X)):  # noqa: B008
        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = f(x)
            return tape.gradient(y, x)

        with tf.autodiff.ForwardAccumulator(x, x[::-1]) as forward:
            y = f(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            waves = tf.sin(slope(x))
        return tape.gradient(waves, x), forward.jvp(y), tf.vectorized_map(slope, tf.stack([x, -x]))

    expected = in_torch(lower(spec_of(name), "torch", kernels="off"))
    assert_close(in_torch(lower(spec_of(name), "torch")), expected)
    assert_close(jax.jit(lambda: in_jax(lower(spec_of(name), "jax")))(), expected)
    assert_close(in_tensorflow(lower(spec_of(name), "tensorflow")), expected)


def test_sizes_that_a_trace_leaves_open(routes):
    spec, expected = spec_of("several of each"), expected_of("several of each")[0]
    traced = tf.function(lower(spec, "tensorflow"), input_signature=[tf.TensorSpec([None, 19])])
    assert_close(traced(X), expected)
    torch.compiler.reset()
    compiled = torch.compile(
        lower(spec, "torch"), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_close(compiled(torch.tensor(X)), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.ones(7, 19)).shape == (7, 19)
    assert routes == ["cpu"] * 3


def test_an_export_takes_the_plain_form(routes):
    program = torch.export.export(lower(spec_of("elementwise"), "torch"), (torch.tensor(X),))
    assert_close(program.module()(torch.tensor(X)), expected_of("elementwise")[0])
    assert not routes


@each_framework
def test_a_backward_part_alone(backend, routes):
    cube = ops.kernel(lambda x: x**3)
    cube.cpu_backward(lambda x, upstream, dx: np.multiply(3 * x * x, upstream, out=dx))
    y, slopes = gradients(lower(as_layer(cube, "n"), backend), [1, 2])
    assert (y.tolist(), slopes["x"].tolist(), routes) == ([1, 8], [3, 12], ["cpu"])


@each_framework
def test_a_kernel_of_ints_under_vmap(backend):
    @ops.kernel
    def rank(x):
        return ops.argsort(x)

    rank.cpu(lambda x, out: np.copyto(out, np.argsort(x, kind="stable")))
    model = lower(
        as_layer(rank, "n"), backend, kernels="auto" if backend == "tensorflow" else "require"
    )
    mapped = {"torch": torch.vmap, "jax": jax.vmap}.get(
        backend, lambda f: lambda x: tf.vectorized_map(f, x)
    )
    found = mapped(model)(torch.tensor(X) if backend == "torch" else X)
    np.testing.assert_array_equal(found, np.argsort(X))


def doubling(on_cpu, **parts):
    @ops.kernel
    def double(x):
        return 2 * x

    double.cpu(on_cpu)
    for role, function in parts.items():
        getattr(double, role)(function)
    return as_layer(double, "...")


@each_framework
@pytest.mark.parametrize(
    ("on_cpu", "message"),
    [
        (lambda x, out: np.copyto(out, 3 * x), r"for x=float32\[3\]: the result at \[0\] is 3.35"),
        (lambda x, out: 1 / 0, r"ZeroDivisionError.*test_own_kernels.py:\d+: .*1 / 0"),
        (lambda x, out: np.copyto(out[:2], 2 * x[:2]), r"never writes \[2\] of the result"),
        (lambda x, out: np.add(x, x, out=x), "read-only"),
        (lambda x, out: 2 * x, "returns a value"),
    ],
    ids=["wrong", "raises", "leaves an entry", "writes its input", "returns"],
)
def test_a_fault_on_first_use_is_never_hidden(backend, on_cpu, message):
    spec = doubling(on_cpu)
    with pytest.warns(KernelWarning, match=f"replaces the double kernel.*{message}"):
        np.testing.assert_array_equal(run(lower(spec, backend), X), 2 * X)
    with pytest.raises(SpecError, match=message):
        run(lower(spec, backend, kernels="require"), X)


@each_framework
def test_a_cpu_part_that_raises_later_names_its_line(backend):
    def on_cpu(x, out):
        assert x.ndim == 1, "only rows"
        out[...] = 2 * x

    with pytest.raises(
        Exception, match=r"(?s)double kernel fails for x=float32\[5, 19\].*x.ndim == 1"
    ):
        run(lower(doubling(on_cpu), backend), X)


def test_accepts_and_pays_choose_the_plain_form(routes):
    spec = doubling(
        lambda x, out: np.multiply(x, 2, out=out),
        accepts=lambda x: x.size % 3 == 0,
        pays=lambda x, *, context: context.device == "cpu" and x.size > 3,
    )
    for size in (3, 4, 6):
        assert lower(spec, "torch")(np.ones(size)).tolist() == [2] * size
    assert routes == ["cpu"]
    with pytest.raises(SpecError, match="its `accepts` refuses"):
        lower(spec, "torch", kernels="require")(np.ones(4))


@each_framework
def test_first_use_keeps_to_shapes_that_it_accepts(backend, routes):
    def on_cpu(x, out):
        np.multiply(x, 2, out=out)

    run(lower(doubling(on_cpu, accepts=lambda x: x.size % 32 == 0), backend), np.ones(32))
    assert routes == ["cpu"]
    spec = doubling(on_cpu, accepts=lambda x: x.size == 7)
    with pytest.raises(SpecError, match="Give it `examples`"):
        run(lower(spec, backend, kernels="require"), np.ones(7))


@each_framework
def test_each_call_is_tried_on_the_examples_that_suit_it(backend, routes):
    @ops.kernel
    def shifted(x, bias):
        return 2 * x if bias is None else 2 * x + bias

    shifted.cpu(lambda x, bias, out: np.copyto(out, 2 * x + (0 if bias is None else bias)))
    shifted.examples(lambda: [(X, None), (X[0], X[1])])
    run(lower(as_layer(lambda x: shifted(shifted(x, None)[0], x[1]), "rows 19"), backend), X)
    assert routes == ["cpu"] * 2
    spec = as_layer(lambda x: shifted(x, x), "rows 19")
    with pytest.raises(SpecError, match=r"none of its `examples` suits.*x, bias.*\(3, 19\)"):
        run(lower(spec, backend, kernels="require"), X)


@each_framework
@pytest.mark.parametrize("layout", [Layout(3, "float32"), Layout((3,), np.float32)])
def test_a_residual_that_only_some_frameworks_could_make(backend, layout):
    spec = doubling(lambda x, out, saved: np.copyto(out, 2 * x), residuals=lambda x: [layout])
    with pytest.warns(KernelWarning, match="Write one as Layout"):
        np.testing.assert_array_equal(run(lower(spec, backend), X), 2 * X)


@each_framework
def test_rows_that_are_declared_independent_and_are_not(backend):
    centred = ops.kernel(lambda x: x - ops.mean(x), batched=["x"])
    centred.cpu(lambda x, out: np.subtract(x, x.mean(), out=out))
    with pytest.warns(KernelWarning, match="Leave out `batched`"):
        run(lower(as_layer(centred, "... 19"), backend), X)


def noting_what_is_needed():
    """A kernel whose backward pass leaves NaN in a gradient that is not needed."""
    asked = []

    @ops.kernel
    def product(x, weight):
        return x * weight

    @product.cpu_backward
    def backward(x, weight, upstream, of_x, of_weight, *, needed):
        asked.append(needed)
        of_x[...] = upstream * weight if needed[0] else np.nan
        of_weight[...] = upstream * x if needed[1] else np.nan

    return as_layer(product, "2", "2"), asked


@each_framework
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_part_is_told_which_gradients_are_needed(backend, is_compiled):
    spec, asked = noting_what_is_needed()
    model = lower(spec, backend, kernels="require")
    x, weight = (tensor(backend, np.float32(each)) for each in ([1, 2], [3, 4]))
    if backend == "torch":
        call = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
        [found] = torch.autograd.grad(call(x, weight.requires_grad_()).sum(), weight)
    elif backend == "jax":
        slope = jax.grad(lambda x, weight: model(x, weight).sum(), 1)
        found = (jax.jit(slope) if is_compiled else slope)(x, weight)
    else:

        def slope(x, weight):
            with tf.GradientTape() as tape:
                tape.watch(weight)
                y = model(x, weight)
            return tape.gradient(y, weight)

        found = (tf.function(slope) if is_compiled else slope)(x, weight)
    assert np.asarray(found).tolist() == [1, 2]
    assert asked[-1] == (False, True)
    assert len(asked) <= 4  # with those of its first use


def test_a_tape_around_a_graph_gets_a_gradient_that_the_tape_inside_did_not_need():
    model = lower(noting_what_is_needed()[0], "tensorflow", kernels="require")

    @tf.function
    def inner(x, weight):
        with tf.GradientTape() as tape:
            tape.watch(weight)
            y = model(x, weight)
        return y + 10 * tape.gradient(y, weight)

    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant([1.0, 2.0]))
        y = inner(x, tf.constant([3.0, 4.0]))
    assert tape.gradient(y, x).numpy().tolist() == [13, 14]
