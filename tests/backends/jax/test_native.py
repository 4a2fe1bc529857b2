"""Each layer takes what JAX does to any pytree: alone, and inside a hand-written one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import HOST, SPECS, input_of, model_of

from isolayer.backends import cast
from isolayer.spec import SpecError


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Host:
    own: jax.Array
    parts: dict

    def __call__(self, x):
        return self.apply(x)[0]

    def apply(self, x, training=False):
        outputs, parts = [], {}
        for name, part in sorted(self.parts.items()):
            given = (x > 0).astype(int) if name == "Embedding" else x * self.own
            y, parts[name] = part.apply(given.reshape(-1, *SPECS[name][1]), training=training)
            outputs.append(y.reshape(len(x), -1))
        return jnp.concatenate(outputs, 1), Host(self.own, parts)

    def params(self):
        return {"own": self.own, **{name: part.params() for name, part in self.parts.items()}}

    def bind(self, params):
        return Host(params["own"], {k: part.bind(params[k]) for k, part in self.parts.items()})


IN_HOST = pytest.param(HOST, marks=pytest.mark.promises)
each_subject = pytest.mark.parametrize("name", [IN_HOST, *SPECS])
# Compiling takes seconds, and the host holds every layer.
each_to_compile = pytest.mark.parametrize(
    "name", [IN_HOST, *(pytest.param(name, marks=pytest.mark.slow) for name in SPECS)]
)


@functools.cache
def make(name, seed=0):
    if name != HOST:
        return model_of(name, "jax", seed=seed)
    return Host(jnp.full(4, 0.5 + seed), {name: make(name, seed) for name in SPECS})


def assert_close(got, expected, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), b, tolerance, tolerance)


def stack(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def loss(params, model, x):
    y, model = model.bind(params).apply(x, training=True)
    return jnp.sin(y).sum(), model


@jax.jit
def step(model, x):
    """The loss, the model afterwards, and the gradients."""
    (value, model), gradients = jax.value_and_grad(loss, has_aux=True)(model.params(), model, x)
    return value, model, gradients


@each_subject
def test_tree_utilities_device_put_and_eval_shape(name):
    model, x = make(name), input_of(name)
    leaves, structure = jax.tree.flatten(model)
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert {*map(id, jax.tree.leaves(model.params()))} <= {*map(id, leaves)}
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert all(eval(f"m{p}", {"m": model}) is x for p, x in zip(paths, leaves, strict=True))
    assert_close(jax.device_put(jax.device_get(structure.unflatten(leaves))), model, 0)
    shapes = jax.eval_shape(lambda model: model, model)
    y, after = jax.eval_shape(lambda model, x: model.apply(x, training=True), shapes, x)
    assert (y.shape[0], y.dtype) == (3, jnp.float32)
    assert jax.tree.flatten(after) == jax.tree.flatten(shapes)


@each_subject
def test_no_retrace_when_only_values_change(name):
    traces = []

    @jax.jit
    def call(model, x):
        traces.append(model)
        return model.apply(x, training=True)

    for seed in (0, 1):
        call.trace(make(name, seed), input_of(name, seed=seed))
    assert len(traces) == 1


@each_to_compile
def test_vmap_over_stacked_models_and_over_inputs(name):
    models, xs = [make(name, seed) for seed in (0, 1)], [input_of(name, seed=s) for s in (0, 1)]

    @jax.jit
    def mapped(models, xs):
        def one(model):
            return jax.vmap(lambda x: loss(model.params(), model, x))(xs)

        return jax.vmap(one, axis_size=2)(models)  # some have no array to show it

    expected = stack(*(stack(*(step(model, x)[:2] for x in xs)) for model in models))
    assert_close(mapped(stack(*models), stack(*xs)), expected)


@each_to_compile
def test_optax_in_a_scan_with_checkpoint(name):
    model, xs = make(name), [input_of(name, seed=seed) for seed in (0, 1)]
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1e-3))

    def turn(model, x):
        gradients, model = jax.grad(jax.checkpoint(loss), has_aux=True)(model.params(), model, x)
        updates, _ = optimizer.update(gradients, optimizer.init(gradients), model.params())
        return model.bind(optax.apply_updates(model.params(), updates)), gradients

    got, history = jax.lax.scan(turn, model, stack(*xs)), []
    for x in xs:
        _, model, gradients = jax.device_get(step(model, x))
        history.append(gradients)
        params = jax.tree.map(lambda p, g: p - 1e-3 * (g + 0.5 * p), model.params(), gradients)
        model = model.bind(params)
    assert_close(got, (model, stack(*history)))


@each_to_compile
def test_jvp_and_hessian(name):
    model, x, rng = make(name), input_of(name), np.random.default_rng(0)
    direction = jax.tree.map(lambda p: rng.normal(size=p.shape).astype("f4"), model.params())

    def moved(t):
        return jax.tree.map(lambda p, d: p + t * d, model.params(), direction)

    def along(t):
        return loss(moved(t), model, x)[0]

    def slope(t):
        gradients = jax.device_get(step(model.bind(moved(t)), x)[2])
        return sum(map(np.vdot, jax.tree.leaves(gradients), jax.tree.leaves(direction)))

    first, second = jax.jit(lambda t: (jax.jvp(along, (t,), (1.0,))[1], jax.hessian(along)(t)))(0.0)
    assert first == pytest.approx(slope(0.0), rel=1e-4, abs=1e-4)
    assert second == pytest.approx((slope(1e-3) - slope(-1e-3)) / 2e-3, rel=1e-2, abs=1e-2)


@pytest.mark.parametrize("name", [HOST, "BatchNorm", "Gate"])
def test_differentiating_a_buffer_raises(name):
    with pytest.raises(SpecError, match="is a buffer, but is being differentiated"):
        jax.eval_shape(jax.grad(lambda m: m(input_of(name)).sum(), allow_int=True), make(name))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_model_stays_in_its_dtype(name, dtype):
    model = cast(make(name), dtype)
    value, after, gradients = jax.eval_shape(
        lambda m: jax.tree.map(jnp.asarray, step.__wrapped__(m, input_of(name))), model
    )
    assert {x.dtype.name for x in (value, *jax.tree.leaves(gradients))} == {dtype}
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(model)]
