"""Each way to lose a gradient inside a spec is found before any training."""

import warnings

import numpy as np
import pytest

from isolayer import layers
from isolayer.backends import lower, native
from isolayer.cli import main
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import (
    Buffer,
    GradientWarning,
    Layer,
    SpecError,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)


class Uses(Layer):
    use: object = static()
    gate: Trainable = trainable("3", default=init.ones)
    kept: Buffer = buffer("3", default=init.zeros)

    @shaped("... 3")
    def forward(self, x):
        return self.use(self, x)


def warnings_of(spec):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lower(spec, "numpy")
    return [str(each.message) for each in caught if each.category is GradientWarning]


def through_a_buffer(self, x):
    self.kept.assign(self.gate * 2)
    return x * self.kept


def only_in_a_later_turn(self, x):
    def step(carry, row):
        return (carry[1], self.gate), carry[0] * row

    return ops.scan(step, (ops.ones(3), ops.ones(3)), x[..., None, :], axis=-2)[1]


def without_a_rule(self, x):
    return ops.custom_gradient(lambda g, y, a, b: (g, None))(ops.add)(x, x * self.gate)


@pytest.mark.parametrize(
    ("use", "cause", "line"),
    [
        (lambda self, x: x * (x > self.gate), "a comparison", "x > self.gate"),
        (lambda self, x: x[..., ops.argmax(self.gate)], "ops.argmax", "ops.argmax(self.gate)"),
        (lambda self, x: x * ops.round(2 * self.gate), "ops.round", "ops.round(2"),
        (lambda self, x: x * ops.sign(self.gate), "ops.sign", "ops.sign("),
        (lambda self, x: x // self.gate, "ops.floor_divide", "x // self"),
        (lambda self, x: x * ops.astype(self.gate, int), "a cast to int", "ops.astype("),
        (lambda self, x: x * ops.stop_gradient(self.gate), "ops.stop_gradient", "ops.stop_"),
        (through_a_buffer, "the `assign` to 'kept'", "self.kept.assign("),
        (without_a_rule, "the custom gradient of add", "ops.custom_gradient("),
        (lambda self, x: x, "never read", ""),
    ],
)
def test_the_warning_names_the_field_the_cause_and_the_line(use, cause, line):
    [message] = warnings_of(layers.Sequential([Uses(use)]))
    said, _, place = message.partition("\n")
    assert "'layers.0.gate'" in said
    assert cause in said
    assert line in place
    assert ("test_lost_gradients.py:" in place) == bool(line)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x: x * self.gate if self.training else x,
        lambda self, x: x * (self.gate + ops.stop_gradient(ops.round(self.gate) - self.gate)),
        lambda self, x: x * ops.custom_gradient(lambda g, y, x: g)(ops.round)(self.gate),
        lambda self, x: ops.spline(x, self.gate, self.gate, self.gate, 1)[1],
        lambda self, x: x * ops.sort(self.gate),
        only_in_a_later_turn,
    ],
)
def test_any_one_path_is_enough(use):
    assert not warnings_of(Uses(use))


class Taught(Layer):
    teacher: Layer
    head: Layer

    @shaped("... 3")
    def forward(self, x):
        return self.head(x) - ops.stop_gradient(self.head(self.teacher(x)))


def test_each_call_of_a_shared_layer_counts_by_itself_and_a_field_can_be_excused():
    parts = layers.Dense(3, 3), layers.Dense(3, 1)
    [message] = warnings_of(Taught(*parts))
    assert "trainables 'teacher.weight', 'teacher.bias':" in message
    assert not warnings_of(type("Meant", (Taught,), {"without_gradient": ("teacher",)})(*parts))
    meant = type("Meant", (Uses,), {"without_gradient": ("gate",)})
    assert not warnings_of(layers.Sequential([meant(lambda self, x: x)]))
    with pytest.raises(SpecError, match="lists 'gaet', which is neither"):
        type("Typo", (Uses,), {"without_gradient": ("gaet",)})(None)


def test_no_warning_for_a_flow_whose_weights_act_only_through_the_log_determinant():
    assert not warnings_of(layers.Flow(layers.RollingSplineCoupling(2, depth=2), layers.Uniform(2)))

    class OnlyLogDet(Layer):
        bijector: Layer

        @shaped("... 2")
        def forward(self, x):
            return self.bijector(x)[1]

    assert not warnings_of(OnlyLogDet(layers.SplineCoupling(2)))


def test_native_and_build_warn_and_the_check_fails(tmp_path, capsys, checked):
    with pytest.warns(GradientWarning, match="never read") as caught:
        native(Uses, "numpy")(lambda self, x: x)
    assert caught[0].filename == __file__
    source = "from isolayer.layers import *\nm = Sequential([Dense(2, 2), lambda x: x > 0])"
    (tmp_path / "m.py").write_text(source)
    assert main(["build", str(tmp_path / "m.py")]) == 0
    assert "m.py:2" in capsys.readouterr().err
    options = {"backends": ["torch"], "checks": ["gradients"], "examples": 2}
    [failure] = checked(Uses(lambda self, x: x * ops.floor(self.gate)), **options).failures
    assert failure.field == "gate"
    assert "ops.floor(self.gate)" in failure.message
    meant = type("Meant", (Uses,), {"without_gradient": ("gate",)})
    assert checked(meant(lambda self, x: x * ops.floor(self.gate)), **options).ok


def into_numpy(x):
    out = np.zeros(3)
    out[0] = x[0]
    return out


@pytest.mark.parametrize(
    "escape",
    [lambda x: float(x[0]), lambda x: x.numpy(), np.asarray, lambda x: np.array([*x]), into_numpy],
)
def test_a_value_cannot_leave_the_trace(escape):
    with pytest.raises(SpecError, match=r"gradient and all.*ops\.zeros"):
        lower(as_layer(escape, "3"), "numpy")


def test_nor_can_one_come_from_another():
    kept = []
    lower(as_layer(lambda x: kept.append(x) or x, "3"), "numpy")
    with pytest.raises(SpecError, match="kept from another call"):
        lower(as_layer(lambda x: x + kept[0], "3"), "numpy")


def test_a_comparison_that_the_gradient_passes_by_is_not_blamed():
    def stopped(self, x):
        leaky = ops.where(self.gate > 0, self.gate, self.gate / 10)
        return x * ops.stop_gradient(leaky)

    [message] = warnings_of(Uses(stopped))
    assert "cut by ops.stop_gradient" in message
