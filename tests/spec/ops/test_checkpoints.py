import functools
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from frameworks import FRAMEWORKS, each_framework, run, run_training, tensor, to_numpy
from installed import jax, needs, tf, torch

from isolayer import check, layers, lower, state, with_lora
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.spec import Buffer, Layer, SpecError, Trainable, buffer, init, ops, shaped, trainable
from isolayer.spec.tracing.tracer import trace

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


class Pair(NamedTuple):
    values: object
    best: object


class Counted(Layer):
    """Its result, and its gradient, depend on a buffer that it assigns."""

    total: Buffer = buffer("4", default=init.ones)

    @shaped("... 4")
    def forward(self, x):
        y = self.scaled(x)
        self.total.assign(self.total + 0.25)
        return y

    @shaped("... 4")
    def scaled(self, x):
        return ops.sin(x * self.total)


def block():
    return layers.Sequential(
        [layers.Dense(4, 4, "tanh"), layers.BatchNorm(4), layers.Dropout(0.25), Counted()]
    )


class Wrapping(Layer):
    saves: bool

    def wrap(self, function):
        return ops.checkpoint(function) if self.saves else function


class Stack(Wrapping):
    blocks: list

    @shaped("batch 4")
    def forward(self, x):
        for each in self.blocks:
            x = self.wrap(each)(x)
        return x


class Nested(Wrapping):
    """Nests, keywords, own fields and draws, captured tensors, and one child called thrice."""

    child: Layer
    gain: Trainable = trainable("4", default=init.normal(1.0))
    calls: Buffer = buffer("", default=0, dtype=int)

    @shaped("batch 4")
    def forward(self, x):
        outside = ops.exp(x / 4)

        def inner(given, *, power, unused=None):
            y = self.wrap(self.child)(given["x"] * self.gain) + outside
            self.calls.assign(self.calls + 1)
            y = ops.random.dropout(self.child(y), 0.25) ** power * self.calls
            return {"pair": Pair(y, ops.argmax(given["more"][0], -1)), "none": None, "n": 3}

        found = self.wrap(inner)({"x": x, "more": [x]}, power=2)
        y = found["pair"].values * found["n"] + found["pair"].best[:, None]
        return self.child(y / x.shape[0]) + self.gain


class InLoops(Wrapping):
    cell: Layer
    counted: Layer
    assigns: bool
    gain: Trainable = trainable("4", default=init.normal(1.0))

    @shaped("batch 4")
    def forward(self, x):
        def turn(carry, row):
            y = ops.random.dropout(self.cell(carry + row), 0.25) * self.gain
            return self.counted.scaled(y), y

        def whole(x):
            return ops.scan(turn, x[0], x)[1]

        x = ops.scan(self.wrap(turn), x[0], x)[1]
        x = ops.cond(ops.sum(x * x) > 0, self.wrap(self.cell), lambda x: x, x)
        x = self.wrap(whole)(x)
        return self.counted(x) if self.assigns else x


class Cached(Wrapping):
    """It writes a part of a buffer, which happens in place unless it has a checkpoint itself."""

    rows: Buffer = buffer("8 4", default=init.ones)
    at: Buffer = buffer("", default=0, dtype=int)

    @shaped("batch 4")
    def forward(self, x):
        def written(x):
            self.rows.assign(rows := ops.dynamic_update_slice(self.rows, x[:2], self.at))
            self.at.assign(self.at + 1)
            return ops.tanh(x * ops.mean(rows * rows, 0))

        return self.wrap(written)(written(x))


def in_loops(saves, assigns=True):
    return InLoops(saves, layers.MaskedDense(4, 4, np.tri(4) > 0, "tanh"), Counted(), assigns)


def with_kernels(saves):
    masked = layers.MaskedDense(4, 32, init.bernoulli(0.5), "tanh")
    sparse = layers.Sequential([masked, layers.TopK(k=2), layers.Dense(32, 4)])
    return Stack(saves, [sparse, with_lora(layers.Dense(4, 4, "tanh"), 2)])


SPECS = {
    "stack": lambda saves: Stack(saves, [block()]),
    "nested": lambda saves: Nested(saves, block()),
    "loops": in_loops,
    "loops alone": functools.partial(in_loops, assigns=False),
    "caches": lambda saves: Stack(saves, [Cached(False), Cached(saves)]),
    "kernels": with_kernels,
}


def steps(spec, backend, compiler=None, random="portable", count=2):
    """The outputs and gradients of some training steps, and the state after them."""
    model, x, found = lower(spec, backend, random=random), tensor(backend, X), []
    weights = tensor(backend, X[::-1].copy())
    if backend == "torch":
        torch.manual_seed(0)
        torch.compiler.reset()
        call = torch.compile(model, fullgraph=True, backend=compiler) if compiler else model
        sources = [x.requires_grad_(), *model.parameters()]

        def step(model):
            y = call(x)
            return [y, *torch.autograd.grad((y * weights).sum(), sources)], model

    elif backend == "jax":

        def step(model):
            def loss(params, x):
                y, after = model.bind(params).apply(x, training=True)
                return (y * weights).sum(), (y, after)

            slopes, (y, after) = jax.grad(loss, (0, 1), has_aux=True)(model.params(), x)
            return [y, *jax.tree.leaves(slopes)], after

        step = jax.jit(step) if compiler else step
    else:
        call = functools.partial(model, training=True)
        call = tf.function(call, jit_compile="xla" in compiler) if "tape" in str(compiler) else call

        def whole():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = call(x)
                loss = tf.reduce_sum(y * weights)
            return [y, *tape.gradient(loss, [x, *model.trainable_variables])]

        if compiler in ("graph", "xla"):
            whole = tf.function(whole, jit_compile=compiler == "xla")

        def step(model):
            return whole(), model

    for _ in range(count):
        arrays, model = step(model)
        found += [to_numpy(model, each) for each in arrays]
    return [*found, *state(model).values()]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * max(1, np.abs(b).max()))


def way(name, backend, compiler, *marks):
    return pytest.param(name, backend, compiler, marks=[getattr(pytest.mark, x) for x in marks])


COMPILERS = {
    "torch": [None, "aot_eager", "inductor"],
    "jax": [None, "jit"],
    "tensorflow": [None, "graph", "xla", "graph in a tape", "xla in a tape"],
}
QUICK = [
    ("caches", "torch", None),
    ("nested", "torch", None),
    ("nested", "tensorflow", None),
    ("stack", "jax", "jit"),
]
PROMISED = [
    ("stack", "torch", "aot_eager"),
    ("stack", "tensorflow", "xla"),
    ("loops", "torch", None),
]
WAYS = [
    (name, backend, each)
    for name in SPECS
    if name != "loops alone"
    for backend in FRAMEWORKS
    for each in COMPILERS[backend]
]


@pytest.mark.parametrize(
    ("name", "backend", "compiler"),
    [way(*x, *([] if x in QUICK else ["promises"] if x in PROMISED else ["slow"])) for x in WAYS],
)
def test_outputs_gradients_buffers_and_draws_are_those_without_it(name, backend, compiler):
    needs(backend)
    if name == "loops" and backend == "torch" and compiler:
        name = "loops alone"  # a compiled loop cannot read a buffer that is assigned after it
    assert_same(steps(SPECS[name](True), backend, compiler), without_checkpoints(name, backend))


@functools.cache
def without_checkpoints(name, backend):
    return steps(SPECS[name](False), backend, "jit" if backend == "jax" else None)


class Dropping(Layer):
    @shaped("batch 4")
    def forward(self, x):
        def twice(x):
            return ops.random.dropout(x, 0.25) * ops.random.uniform(x.shape)

        return ops.checkpoint(twice)(ops.checkpoint(twice)(x))


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [
        pytest.param(backend, each, marks=[pytest.mark.slow] * bool(each or backend == "jax"))
        for backend in FRAMEWORKS
        for each in COMPILERS[backend]
    ],
)
def test_native_draws_are_repeated_in_the_second_pass_and_move_on_in_the_next_step(
    backend, compiler
):
    needs(backend)
    y, slope, later, later_slope = steps(Dropping(), backend, compiler, "native")
    assert_same([slope * X, later_slope * X], [y * X[::-1], later * X[::-1]])
    assert not np.array_equal(y, later)


def test_pytorchs_native_draws_are_those_without_it():
    needs("torch")
    assert_same(*(steps(SPECS["stack"](x), "torch", random="native") for x in (True, False)))


@pytest.mark.parametrize("name", SPECS)
def test_the_reference_just_calls_the_function(name):
    found, expected = (run_training(lower(SPECS[name](x), "numpy"), X)[0] for x in (True, False))
    np.testing.assert_array_equal(found, expected)


def smooth(saves):
    return Stack(saves, [layers.MLP([4, 5, 4], "tanh"), Stack(saves, [layers.Dense(4, 4, "tanh")])])


def second_derivative(model, backend):
    x = tensor(backend, X)
    if backend == "jax":
        return jax.jit(jax.grad(lambda x: (jax.grad(lambda x: model(x).sum())(x) ** 2).sum()))(x)
    if backend == "torch":
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad((slope**2).sum(), x)[0]
    return tensorflows_second_derivative(model, x)


def tensorflows_second_derivative(model, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = model(x)
        total = tf.reduce_sum(inner.gradient(y, x) ** 2)
    slopes = outer.gradient(total, [x, *model.trainable_variables])
    return tf.concat([tf.reshape(each, [-1]) for each in slopes], 0)


@pytest.mark.promises
@each_framework
def test_second_derivatives(backend):
    models = [lower(smooth(saves), backend) for saves in (True, False)]
    assert_same(*([to_numpy(model, second_derivative(model, backend))] for model in models))


def tensorflows_transforms(model):
    x = tf.constant(X)

    def forward_mode():
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            return accumulator.jvp(model(x))

    def slopes(call):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x)
        return tape.jacobian(y, x)

    any_batch = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 4])])
    return [
        forward_mode(),
        tf.function(forward_mode)(),
        slopes(model),
        slopes(any_batch),
        slopes(lambda x: tf.vectorized_map(model, x[:, None])),
        tf.function(lambda: tensorflows_second_derivative(model, x))(),
    ]


@pytest.mark.slow
def test_tensorflows_transforms():
    assert_same(*(tensorflows_transforms(lower(smooth(x), "tensorflow")) for x in (True, False)))


@pytest.mark.slow
def test_inside_tensorflows_own_checkpoint():
    def slope(saves):
        model, x = lower(SPECS["nested"](saves), "tensorflow", random="portable"), tf.constant(X)
        with tf.GradientTape() as tape:
            y = tf.recompute_grad(lambda x: model(x, training=True))(x) * X
        return [*tape.gradient(y, model.trainable_variables), *state(model).values()]

    assert_same(slope(True), slope(False))


@pytest.mark.slow
def test_a_traced_child_that_assigns_is_refused_on_tensorflow():
    model = lower(Stack(True, [Counted()]), "tensorflow")
    model.blocks[0], x = tf.function(model.blocks[0]), tf.Variable(X)
    with tf.GradientTape() as tape:
        y = model(x)
    with pytest.raises(SpecError, match=r"ops\.checkpoint cannot repeat"):
        tape.gradient(y, x)


def test_the_second_pass_has_the_weights_of_a_functional_call_and_the_mode_of_the_first():
    def slopes(saves):
        model = lower(SPECS["stack"](saves), "torch", random="portable")
        others = {k: (x.detach() + 1).requires_grad_() for k, x in model.named_parameters()}
        y = torch.func.functional_call(model, others, torch.tensor(X))
        model.eval()
        found = torch.autograd.grad(y.square().sum(), [*others.values()])
        assert not any(each.training for each in model.modules())
        return found

    assert_same(*([x.numpy() for x in slopes(saves)] for saves in (True, False)))


def test_a_child_of_pytorchs_own_counts_each_batch_once():
    model = lower(Stack(True, [layers.BatchNorm(4)]), "torch")
    model.blocks[0] = torch.nn.BatchNorm1d(4)
    model(torch.tensor(X)).square().sum().backward()
    assert model.blocks[0].num_batches_tracked == 1


def test_pytorch_keeps_no_activation_and_runs_the_child_twice():
    model, seen = lower(Stack(True, [layers.MLP([4, 5, 5, 4], "tanh")]), "torch"), []
    first = model.blocks[0].layers[0]
    first.register_forward_hook(lambda _, x, y: seen.append(weakref.ref(y)))
    loss = model(torch.tensor(X)).sum()
    assert [each() for each in seen] == [None]
    loss.backward()
    assert len(seen) == 2


def test_torch_func_just_calls_the_function():
    def slopes(model):
        return torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(torch.tensor(X))

    assert_same(*([slopes(lower(smooth(x), "torch")).detach().numpy()] for x in (True, False)))


@pytest.mark.slow
@each_framework
def test_an_export_is_just_the_function(backend, tmp_path):
    model, x = lower(smooth(True), backend), tensor(backend, X)
    if backend == "torch":
        program = torch.export.export(model, (x,))
        assert "checkpoint" not in str(program.graph)
        call = program.module()
    elif backend == "jax":
        call = jax.export.deserialize(jax.export.export(jax.jit(model))(x).serialize()).call
    else:
        model.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 4])])
        tf.saved_model.save(model, tmp_path)
        loaded = tf.saved_model.load(tmp_path)
        call = loaded.serve
    assert_same([to_numpy(model, call(x))], [run(lower(smooth(False), "numpy"), X)])


def test_a_stack_of_checkpoints_is_printed_as_a_loop():
    program = trace(Stack(True, [layers.Dense(4, 4) for _ in range(3)]))
    source = print_file({"Model": program}, find_backend("torch").dialect).source
    assert "for block in self.blocks:\n            x = iso.checkpoint(block)(x)\n" in source


@pytest.mark.parametrize("given", [3, None, layers.Dense])
def test_it_takes_only_a_function_or_a_child(given):
    with pytest.raises(SpecError, match=r"ops\.checkpoint got .* Give it a function or a child"):
        ops.checkpoint(given)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "loops"])
def test_conformance(name):
    report = check(SPECS[name](True), examples=3)
    assert not report.failures, str(report)


def in_keras(saves):
    import keras

    layer = lower(SPECS["nested"](saves), "keras", random="portable")
    model = keras.Sequential([keras.Input((4,)), layer])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    model.fit(X, X, epochs=2, shuffle=False, verbose=0)
    return layer


def in_nnx(saves):
    from flax import nnx

    module = lower(SPECS["nested"](saves), "nnx", random="portable")

    @nnx.jit
    def step(module):
        slopes = nnx.grad(lambda module: (module(X, training=True) ** 2).mean())(module)
        params = nnx.state(module, nnx.Param)
        nnx.update(module, jax.tree.map(lambda x, slope: x - 1e-3 * slope, params, slopes))

    step(module)
    step(module)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(("package", "trained"), [("keras", in_keras), ("flax", in_nnx)])
def test_a_wrapper_trains_as_without_it(package, trained):
    needs(package)
    assert_same(*([*state(trained(saves)).values()] for saves in (True, False)))
