"""`against=`: models that were written by hand."""

import numpy as np
import pytest
from installed import eqx, jax, jnp, nn, tf, torch

from isolayer.conformance import Case, Port
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import (
    BatchNorm,
    Dense,
    Dropout,
    LayerNorm,
    MaskedDense,
    MultiHeadAttention,
    Sequential,
)
from isolayer.spec import Buffer, Layer, SpecError, buffer, init, ops, shaped

SPEC = MaskedDense(4, 3, init.bernoulli(0.5), "gelu")
IDENTITY = Sequential([lambda x: x])
TRANSPOSED = {"weight": ("weight", np.transpose), "mask": ("keep", np.transpose)}


# Each port is in a function, so that the process of one backend imports no other.
def torch_port(is_registered=True):
    class Masked(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.keep = torch.nn.Buffer(torch.ones(3, 4)) if is_registered else torch.ones(3, 4)

        def forward(self, inputs):
            return torch.nn.functional.gelu(inputs @ (self.weight * self.keep).T + self.bias)

    return Masked()


def jax_port(mask_dtype=bool):
    class Masked(eqx.Module):
        weight: jax.Array
        bias: jax.Array
        mask: jax.Array

        def __call__(self, x):
            weight = self.weight * jax.lax.stop_gradient(self.mask)
            return jax.nn.gelu(x @ weight + self.bias, approximate=False)

    return Masked(jnp.ones((4, 3)), jnp.ones(3), jnp.ones((4, 3), mask_dtype))


def tensorflow_port(approximate=False):
    class Masked(tf.Module):
        def __init__(self):
            self.weight, self.bias = tf.Variable(tf.ones((4, 3))), tf.Variable(tf.ones(3))
            self.mask = tf.Variable(tf.ones((4, 3)), trainable=False)

        def __call__(self, x):
            hidden = tf.tensordot(x, self.weight * self.mask, 1) + self.bias
            return tf.nn.gelu(hidden, approximate)

    return Masked()


def found(report):
    return {(failure.check, failure.backend, failure.field) for failure in report.failures}


@pytest.mark.slow
def test_faithful_ports_pass_every_check_that_applies(checked):
    ports = {"torch": Port(torch_port, TRANSPOSED), "jax": jax_port, "tensorflow": tensorflow_port}
    report = checked(SPEC, against=ports, examples=2)
    assert report.ok, str(report)
    others = {(r.check, r.backend): r.status for r in report.results if r.status != "passed"}
    skipped = [("dtype", "tensorflow"), *(("kernels", backend) for backend in ports)]
    assert others == dict.fromkeys(skipped, "not applicable")


@pytest.mark.promises
def test_the_usual_mistakes_are_caught(checked):
    ports = {
        "torch": Port(lambda: torch_port(is_registered=False), TRANSPOSED),
        "jax": lambda: jax_port(mask_dtype=float),
        "tensorflow": lambda: tensorflow_port(approximate=True),
    }
    report = checked(
        SPEC, against=ports, examples=2, checks=["values", "roles", "placement", "state"]
    )
    assert found(report) == {
        ("placement", "torch", "mask"),
        ("state", "torch", "mask"),
        ("roles", "jax", "mask"),
        ("values", "tensorflow", None),
    }
    assert report.failures[-1].op.startswith("gelu, in MaskedDense")


def test_the_frameworks_own_layers_are_ports_too(checked):
    def keras_norm():
        layer = tf.keras.layers.LayerNormalization()
        layer.build((None, 6))
        return layer

    ports = {
        "torch": Port(lambda spec: nn.LayerNorm(spec.n), {"scale": "weight", "shift": "bias"}),
        "tensorflow": Port(keras_norm, {"scale": "gamma", "shift": "beta"}),
    }
    report = checked(LayerNorm(6), against=ports, checks=["values", "roles"], shrinks=False)
    assert found(report) == {("values", "tensorflow", None)}  # its eps is 1e-3


def test_buffers_modes_and_varied_statics(checked):
    names = {"scale": "weight", "shift": "bias", "mean": "running_mean", "var": "running_var"}

    def make(spec):
        class Norm(nn.BatchNorm1d):
            def forward(self, x):
                return super().forward(x.reshape(-1, spec.n)).view(x.shape)

        return Norm(spec.n)

    options = {"checks": ["values", "roles"], "vary": {"momentum": [0.1, 0.5]}, "examples": 3}
    report = checked(BatchNorm(3), against={"torch": Port(make, names)}, **options)
    assert found(report) == {("roles", "torch", "mean"), ("roles", "torch", "var")}
    assert all(failure.message.endswith("momentum=0.5") for failure in report.failures)


def test_a_port_with_a_mode_of_its_own_fails_and_one_that_draws_is_not_judged(checked):
    options = {"against": {"torch": lambda: nn.Dropout(0.5)}, "checks": ["values"], "examples": 2}
    [failure] = checked(IDENTITY, **options).failures
    assert "training=True" in failure.message
    report = checked(Dropout(0.5), **options)
    assert not (report.ok or report.failures)
    assert "cannot repeat the reference's random draws" in str(report)


@pytest.mark.parametrize(
    ("port", "message"),
    [
        (lambda: nn.Linear(4, 3), "should have shape [4, 3]. If it is laid out otherwise"),
        (lambda: nn.ReLU(), "the model has no 'weight'"),
        (lambda: nn.Linear(), "making the model raised TypeError"),
        (lambda: None, "gave a NoneType. Have it return a torch.nn.Module"),
        (lambda made={}: made.setdefault(0, nn.Linear(4, 3)), "the same model twice"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), "computes weight each"),
    ],
)
def test_a_port_that_does_not_fit_could_not_run(checked, port, message):
    report = checked(Dense(4, 3), against={"torch": port})
    assert (report.ok, report.failures) == (False, [])
    assert message in report.results[0].notes[0]


@pytest.mark.parametrize(
    ("port", "message"),
    [
        (Port(torch_port, {"kernel": "weight"}), "keys are paths of the spec"),
        (Port(torch_port, {"weight": ("weight", np.square)}), "may only rearrange"),
        (Port(torch_port, {"weight": "w", "bias": "w"}), "If one array holds both"),
        (Port(torch_port, {("weight", "bias"): "w"}), r"Give \(path, join\)"),
        (Port(torch_port, {("weight", "bias"): ("w", np.vstack), "bias": "b"}), "'bias' twice"),
        (Port(torch_port, ["weight"]), "Give a dict or a function"),
    ],
)
def test_a_bad_port_is_refused(checked, port, message):
    with pytest.raises(SpecError, match=message):
        checked(Dense(4, 3), against={"torch": port})


def test_a_model_is_no_port(checked):
    with pytest.raises(SpecError, match="Give a function that builds the model"):
        checked(Dense(4, 3), against={"torch": nn.Linear(4, 3)})


def test_a_port_that_was_never_compared_does_not_pass(checked):
    def statuses(spec, make, **options):
        report = checked(spec, against={"torch": make}, shrinks=False, **options)
        return [result.status for result in report.results]

    raises = IDENTITY, lambda: nn.Flatten(8)
    assert statuses(*raises, checks=["dtype"], examples=1) == ["failed"]
    several = ["values", "gradients", "dtype"]
    assert statuses(*raises, checks=several, examples=1) == ["failed", "too few", "too few"]
    only_draws = {"checks": ["values"], "examples": 0, "cases": [Case({"x": [1]}, training=True)]}
    assert statuses(Dropout(0.5), nn.ReLU, **only_draws) == ["too few"]


def test_an_error_in_a_port_quotes_its_line(checked):
    class Broken(nn.Module):
        def forward(self, x):
            return x.missing

    options = {"against": {"torch": Broken}, "checks": ["values"], "examples": 1, "shrinks": False}
    [failure] = checked(IDENTITY, **options).failures
    assert "test_ports.py" in failure.message and "return x.missing" in failure.message


def test_gradients_of_an_output_of_the_wrong_shape_name_the_shape(checked):
    options = {"checks": ["gradients"], "examples": 1, "shrinks": False}
    port = {"torch": lambda: nn.Unflatten(0, (1, -1))}
    [failure] = checked(IDENTITY, against=port, **options).failures
    assert "the output has shape" in failure.message


def test_a_port_is_moved_in_both_modes(checked):
    class Padded(nn.Module):
        def forward(self, x):
            return x if self.training else x + torch.zeros(x.shape)

    options = {"checks": ["placement"], "examples": 4, "shrinks": False}
    [failure] = checked(IDENTITY, against={"torch": Padded}, **options).failures
    assert not failure.case.training


def test_a_variable_that_is_no_field_and_stays_behind_is_noticed(checked):
    def make():
        with tf.device("CPU:0"):
            one = tf.Variable(1.0, trainable=False)

        class Scaled(tf.Module):
            def __call__(self, x):
                return x * one

        return Scaled()

    options = {"checks": ["placement"], "examples": 2, "shrinks": False}
    [failure] = checked(IDENTITY, against={"tensorflow": make}, **options).failures
    assert "used a variable on /device:CPU:0" in failure.message


def test_a_port_that_overwrites_its_argument_fails(checked):
    class Spoiling(nn.Module):
        def forward(self, x):
            y = x.clone()
            x.data.zero_()
            return y

    options = {"checks": ["values"], "examples": 1, "shrinks": False}
    [failure] = checked(IDENTITY, against={"torch": Spoiling}, **options).failures
    assert (failure.field, failure.message[:18]) == ("x", "the call overwrote")


def test_a_jax_port_that_cannot_be_compiled_has_its_values_judged(checked):
    port = {"jax": lambda: lambda x: x if x.sum() > 0 else x * 1}
    options = {"against": port, "examples": 2, "shrinks": False}
    assert checked(IDENTITY, checks=["values"], **options).ok
    assert found(checked(IDENTITY, checks=["compiled"], **options)) == {("compiled", "jax", None)}


@pytest.mark.parametrize(("order", "is_right"), [("query key value", 1), ("key query value", 0)])
def test_one_array_of_a_port_may_hold_several_fields(checked, order, is_right):
    class Attention(nn.MultiheadAttention):
        def forward(self, x, context=None, mask=None):
            return super().forward(x, x, x)[0]

    def each(field):
        return tuple(f"{name}.{field}" for name in order.split())

    names = {
        each("weight"): ("in_proj_weight", lambda *parts: np.hstack(parts).T),
        each("bias"): ("in_proj_bias", lambda *parts: np.hstack(parts)),
        "output.weight": ("out_proj.weight", np.transpose),
        "output.bias": "out_proj.bias",
    }
    report = checked(
        MultiHeadAttention(4, 2),
        against={"torch": Port(lambda: Attention(4, 2, batch_first=True), names)},
        checks=["values", "gradients", "roles", "state"],
        examples=0,
        cases=[Case({"x": np.random.default_rng(0).normal(size=(2, 3, 4))})],
        shrinks=False,
    )
    assert report.ok == is_right, str(report)
    assert ("values" in {failure.check for failure in report.failures}) != is_right


def test_a_port_may_not_train_what_a_spec_with_no_fields_holds_fixed(checked):
    spec = as_layer(lambda x: ops.leaky_relu(x, 0.25), "3")
    options = {"checks": ["roles"], "examples": 1, "shrinks": False}
    report = checked(spec, against={"torch": nn.PReLU}, **options)
    assert found(report) == {("roles", "torch", "weight")}
    assert checked(spec, against={"torch": lambda: nn.LeakyReLU(0.25)}, **options).ok


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_an_extra_trainable_cannot_hide_behind_the_name_of_a_field(checked, backend):
    def in_torch():
        class Twice(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.bias = nn.Linear(4, 3), nn.Parameter(torch.zeros(3))

            def forward(self, x):
                return self.inner(x) + self.bias

        return Twice()

    def in_keras():
        class Twice(tf.keras.layers.Layer):
            def __init__(self):
                super().__init__()
                self.inner = tf.keras.layers.Dense(3)  # whose own bias was not switched off
                self.inner.build((None, 4))
                self.bias = self.add_weight((3,), "zeros")

            def call(self, x):
                return self.inner(x) + self.bias

        return Twice()

    ports = {
        "torch": Port(in_torch, {"weight": ("inner.weight", np.transpose), "bias": "inner.bias"}),
        "tensorflow": Port(in_keras, {"weight": "inner.kernel"}),
    }
    options = {"checks": ["roles"], "examples": 1, "shrinks": False}
    [failure] = checked(Dense(4, 3), against={backend: ports[backend]}, **options).failures
    assert "bias" in failure.field and "which the spec does not have" in failure.message


class Shifted(Layer):
    @shaped("batch 2", "2")
    def forward(self, x, shift=None):
        return x if shift is None else x + shift


def test_a_port_with_an_optional_argument_is_moved_in_both_modes(checked):
    class Padded(nn.Module):
        def forward(self, x, shift=0):
            return x + shift if self.training else x + shift + torch.zeros(x.shape)

    options = {"checks": ["placement"], "examples": 4, "shrinks": False}
    [failure] = checked(Shifted(), against={"torch": Padded}, **options).failures
    assert not failure.case.training


class Tracker(Layer):
    count: Buffer = buffer("1", dtype=int, default=init.ones)
    mean: Buffer = buffer("2", default=init.constant(0.25))

    @shaped("2")
    def forward(self, x):
        self.mean.assign(0.5 * (self.mean + x))
        return x * self.count


@pytest.mark.parametrize("detaches", [True, False])
def test_a_buffer_may_not_keep_the_graph_of_a_call(checked, detaches):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.mean = nn.Buffer(torch.ones(1)), nn.Buffer(torch.zeros(2))

        def forward(self, x):
            self.mean = 0.5 * (self.mean + (x.detach() if detaches else x))
            return x * self.count

    options = {"checks": ["roles"], "examples": 1, "shrinks": False}
    report = checked(Tracker(), against={"torch": Tracking}, **options)
    assert found(report) == (set() if detaches else {("roles", "torch", "mean")})


def test_an_int_and_a_float_may_share_an_array(checked):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.both[1:].lerp_(x.detach(), 0.5)
            return x * self.both[0]

    port = Port(Tracking, {("count", "mean"): ("both", lambda *parts: np.hstack(parts))})
    report = checked(Tracker(), against={"torch": port}, checks=["roles"], examples=1)
    assert report.ok, str(report)


def test_a_fault_of_another_kind_does_not_excuse_the_numbers_of_a_cast(checked):
    class Narrowing(nn.Module):
        def forward(self, x):
            return x.sin().float().to(x.dtype) + torch.zeros_like(x, device="cpu")

    options = {"checks": ["placement", "dtype"], "examples": 1, "shrinks": False}
    report = checked(as_layer(ops.sin, "3"), against={"torch": Narrowing}, **options)
    assert {failure.check for failure in report.failures} == {"placement", "dtype"}


def test_dtype_says_when_it_leaves_numbers_unjudged(checked):
    options = {"checks": ["values", "dtype"], "examples": 1, "shrinks": False}
    report = checked(as_layer(ops.sin, "3"), against={"torch": nn.Tanh}, **options)
    assert found(report) == {("values", "torch", None)}
    assert "only dtypes were judged" in report.results[1].notes[0]


def test_harmless_differences_under_jit_do_not_hide_a_later_fault(checked):
    def forward(x):
        if not isinstance(jnp.zeros(1) + 1, jax.core.Tracer):  # in eager mode
            return x
        return x * (2 if len(x) == 33 else 1 + 2.0**-19)

    options = {"checks": ["values", "compiled"], "examples": 8, "shrinks": False}
    report = checked(as_layer(lambda x: x, "batch"), against={"jax": lambda: forward}, **options)
    assert {failure.check for failure in report.failures} == {"compiled"}
