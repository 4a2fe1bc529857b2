import dataclasses

import numpy as np
import pytest
from frameworks import each_framework, run, run_training
from installed import jax, torch

from isolayer.backends import ModelWarning, cast, load, lower, state
from isolayer.layers import BatchNorm
from isolayer.spec import Buffer, Layer, buffer, init, ops, shaped, static
from isolayer.spec.tracing.tracer import trace

X = np.array([[9.0], [11.0]])


class Tracker(Layer):
    update: object = static()
    level: Buffer = buffer("1", default=init.constant(8))
    count: Buffer = buffer("", default=256.0)

    @shaped("batch 1")
    def forward(self, x):
        if self.training:
            self.count.assign(self.count + 1)
            self.level.assign(self.update(self.level, ops.mean(x, 0), self.count))
        return x - self.level


class Mixer(Layer):
    @shaped("1", "1")
    def forward(self, old, new):
        return self.blend(old, new)

    @shaped("n", "n")
    def blend(self, old, new):
        return 0.999 * old + 0.001 * new


class Delegating(Tracker):
    mixer: Layer = dataclasses.field(default_factory=Mixer)

    @shaped("batch 1")
    def forward(self, x):
        if self.training:
            self.count.assign(self.count + 1)
            self.level.assign(self.mixer(self.level, ops.mean(x, 0)))
        return x - self.level


def in_a_loop(old, new, count):
    def step(carry, x):
        level, last = carry
        return (level + (x - level) / 1000, x), level - last

    (level, _), gaps = ops.scan(step, (old, new), ops.stack([new, new + 1]))
    return level + 0 * gaps[0]


def through_swapped_carries(old, new, count):
    (level, _), _ = ops.scan(
        lambda c, x: ((c[1] + x, c[0]), None), (old, new), ops.ones((2, 1)) / 512
    )
    return level


def after_an_idle_loop(old, new, count):
    return ops.scan(lambda carry, x: (carry, None), old, ops.stack([new, new]))[0] + 0.002


UPDATES = {
    "average": lambda old, new, count: 0.999 * old + 0.001 * new,
    "step": lambda old, new, count: old + (new - old) / (4 * count),
    "guarded": lambda old, new, count: ops.where(new > 0, ops.stop_gradient(old + 0.002), old),
    "stacked": lambda old, new, count: ops.sum(ops.stack([old, new / 5120]), 0),
    "named": lambda old, new, count: ops.astype(old, "float32") + 0.002,
    "scattered": lambda old, new, count: ops.scatter_add(old, np.array([0]), new / 5120),
    "loop": in_a_loop,
    "swapped carries": through_swapped_carries,
    "idle loop": after_an_idle_loop,
    "in another method": None,
    "norm": lambda old, new, count: ops.batch_norm(ops.stack([new, new]), old, old, momentum=1e-3)[
        1
    ],
}


@each_framework
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", UPDATES)
def test_small_steps_add_up_in_a_16_bit_model(backend, name, dtype):
    spec = (Tracker if UPDATES[name] else Delegating)(UPDATES[name])
    model, reference = (lower(spec, b, dtype=dtype) for b in (backend, "numpy"))
    for _ in range(5):
        (y, model), _ = run_training(model, X), reference(X, training=True)
    assert (y.dtype.name, run(model, X).dtype.name) == (dtype, dtype)
    assert state(model)["count"] == 261
    np.testing.assert_allclose(state(model)["level"] - 8, state(reference)["level"] - 8, rtol=0.01)


@pytest.mark.parametrize(
    "update", [lambda old, new, _: new + 1, lambda old, new, _: ops.maximum(old, new + 1)]
)
def test_a_buffer_that_sums_nothing_keeps_the_models_float(update):
    assert {name for _, name in trace(Tracker(update)).accumulators} == {"count"}


@each_framework
def test_batch_norm_keeps_its_statistics_through_casts(backend):
    model = load(lower(BatchNorm(1), backend), {"mean": [10.01], "var": [1e5]}, strict=False)
    model = cast(model, "float16")
    assert (state(model)["mean"], state(model)["var"]) == (np.float32(10.01), 1e5)
    np.testing.assert_allclose(run(model, X), (X - 10.01) / 1e5**0.5, rtol=3e-3)
    y, model = run_training(model, X)
    assert y.dtype == np.float16
    np.testing.assert_allclose(state(model)["mean"], 10.009, rtol=1e-6)
    with jax.enable_x64() if backend == "jax" else np.errstate():
        assert state(cast(model, "float64"))["mean"].dtype == np.float64


def test_binding_16_bit_trainables_changes_no_buffers_dtype():
    class Last(BatchNorm):
        last: Buffer = buffer("n", default=init.zeros)

        @shaped("batch n")
        def forward(self, x):
            self.last.assign(x[0])
            return super().forward(x)

    model = lower(Last(1, momentum=1e-3), "jax")
    half = model.bind(jax.tree.map(lambda x: x.astype("bfloat16"), model.params()))
    y, after = half.apply(X, training=True)
    assert (y.dtype, half(X).dtype, after.last.dtype) == ("bfloat16", "bfloat16", "float32")
    np.testing.assert_allclose(after.var, 1.001, rtol=1e-6)


def test_assigned_16_bit_statistics_are_widened():
    model = lower(BatchNorm(1), "torch")
    model.load_state_dict({k: x.bfloat16() for k, x in model.state_dict().items()}, assign=True)
    assert (model.scale.dtype, model.mean.dtype) == (torch.bfloat16, torch.float32)


@each_framework
def test_a_sum_may_pass_the_largest_float16(backend):
    class Averages(Layer):
        total: Buffer = buffer("1", default=init.constant(2e5))
        count: Buffer = buffer("", default=1e5)

        @shaped("batch 1")
        def forward(self, x):
            self.total.assign(self.total + ops.sum(x, 0))
            self.count.assign(self.count + x.shape[0])
            return x - self.total / self.count, 1000 * x / self.count, self.count > 7e4

    centred, scaled, is_many = run(lower(Averages(), backend, dtype="float16"), X)
    np.testing.assert_allclose([centred, scaled], [X - 2, X / 100], rtol=2e-3)
    assert is_many


def test_a_statistic_that_a_tree_map_has_narrowed_is_pointed_out():
    model = jax.tree.map(lambda x: x.astype("bfloat16"), lower(BatchNorm(1), "jax"))
    with pytest.warns(ModelWarning, match="running statistic '(mean|var)' has been made bfloat16"):
        model.apply(X, training=True)
