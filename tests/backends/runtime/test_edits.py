"""Each edit of a live model takes effect, or says that it cannot."""

import warnings

import numpy as np
import pytest
from frameworks import each_framework, run
from installed import jax, needs, nn, tf, torch

from isolayer.backends import ModelWarning, lower, native
from isolayer.layers import Dense, Dropout, Sequential
from isolayer.spec import Layer, SpecError, ops, shaped, static

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["torch", "jax", "tensorflow", "nnx", "keras", "numpy"])
def anywhere(request):
    if request.param != "numpy":
        needs({"nnx": "flax"}.get(request.param, request.param))
    return request.param


def test_a_static_or_an_absent_field_cannot_change(anywhere):
    model = lower(Sequential([Dropout(0.5), Dense(3, 3, bias=None)]), anywhere)
    model.layers[0].rate, model.note = 0.5, "any other attribute is the user's"
    with pytest.raises(SpecError, match=r"at layers\.0: 'rate' is part of the code"):
        model.layers[0].rate = 0.0
    with pytest.raises(SpecError, match="'bias' is part of the code"):
        model.layers[1].bias = np.zeros(3)
    assert model.layers[0].rate == 0.5


def test_a_field_or_a_child_cannot_become_none(anywhere):
    model = lower(Sequential([Dense(3, 3)]), anywhere)
    with pytest.raises(SpecError, match=r"at layers\.0: its code uses 'bias'.*with bias=None"):
        model.layers[0].bias = None
    with pytest.raises(SpecError, match=r"uses 'layers'.*returns its input"):
        model.layers = None
    assert model(X).shape == X.shape


@each_framework
def test_a_static_that_is_a_function_warns(backend):
    with pytest.warns(ModelWarning, match="'activation' is part of the code") as caught:
        lower(Dense(3, 3, ops.relu), backend).activation = abs
    assert caught[0].filename == __file__


def test_a_subclass_may_use_a_static_and_a_list_in_its_own_forward():
    class Longer(native(Sequential, "torch")):
        def forward(self, x):
            return self.layers[1](super().forward(x))

    class Noisier(native(Dropout, "torch")):
        def forward(self, x):
            return super().forward(x) * self.rate

    model = Longer([Dense(3, 3)])
    model.layers.append(nn.Linear(3, 1))
    assert model(X).shape == (2, 1)
    with pytest.warns(ModelWarning, match="'rate'"):
        Noisier(0.5).rate = 0.1


def test_freezing_and_modes_are_refused_where_the_framework_has_none(anywhere):
    model = lower(Dropout(), anywhere)
    for name, acts_on in [("trainable", "keras"), ("training", "torch")]:
        if anywhere == acts_on:
            setattr(model, name, False)
            continue
        with pytest.raises(SpecError, match=f"`{name}.* nothing"):
            setattr(model, name, False)


@pytest.mark.parametrize("edit", ["append", "delete", "fill", "assign"])
def test_a_list_of_children_keeps_its_entries(anywhere, edit):
    model = lower(Sequential([Sequential([Dense(3, 3), ops.relu, Dense(3, 3)])]), anywhere)
    inner, new = model.layers[0], lower(Dense(3, 3), anywhere)
    if edit == "append":
        inner.layers.append(new)
    elif edit == "delete":
        del inner.layers[2]
    elif edit == "fill":
        inner.layers = type(inner.layers)([inner.layers[0], new, inner.layers[2]])
    else:
        inner.layers = type(inner.layers)([*inner.layers, new])
    with pytest.raises(SpecError, match=r"at layers\.0: layers( has \d entries|\[1\] is no layer)"):
        model(X)


@each_framework
def test_the_last_child_can_be_taken_out_and_another_put_in(backend):
    model, new = lower(Sequential([Dense(3, 3), Dense(3, 3)]), backend), lower(Dense(3, 1), backend)
    model.layers.pop(-1)
    model.layers.append(new)
    np.testing.assert_allclose(run(model, X), run(new, run(model.layers[0], X)))


def test_the_reference_refuses_another_child():
    model = lower(Sequential([Dense(3, 3)]), "numpy")
    model.layers[0] = lower(Dense(3, 3, "relu"), "numpy")
    with pytest.raises(SpecError, match=r"layers\.0 was replaced"):
        model(X)


def test_compiling_sees_a_wrapped_and_an_appended_child():
    model = lower(Sequential([Sequential([Dense(3, 3)]), Dense(3, 2)]), "torch")
    x = torch.tensor(X)
    expected = model(x)
    model.layers[0] = nn.Sequential(model.layers[0])
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    model.layers.append(nn.ReLU())
    with pytest.raises(SpecError, match="3 entries"):
        torch.compile(model, backend="eager")(x)


class Noisy(Layer):
    def forward(self, x, times=1, mask=None):
        return x * (0 if self.training else times)

    def halved(self, x):
        return x / 2 if self.training else x


class Parent(Layer):
    use: object = static()
    noisy: Layer = static()

    @shaped("batch 3")
    def forward(self, x):
        return self.use(self.noisy, x)


def thrice(noisy, x):
    return noisy(x) + noisy(x[0]) + noisy(x[..., None])[..., 0]


def test_each_call_of_a_child_has_its_mode_and_hooks():
    model, shapes = lower(Parent(thrice, Noisy()), "torch"), []
    model.noisy.eval().register_forward_hook(lambda _, given, y: shapes.append(y.shape))
    np.testing.assert_allclose(model(X), 2 * X + X[0])
    assert shapes == [(2, 3), (3,), (2, 3, 1)]
    model.noisy = nn.ReLU()
    torch.compiler.reset()
    y = torch.compile(model, backend="eager", fullgraph=True)(torch.tensor(X))
    np.testing.assert_allclose(y, 2 * X.clip(0) + X[0].clip(0))


def test_each_call_of_a_child_has_the_models_mode(anywhere):
    model = lower(Parent(thrice, Noisy()), anywhere)
    if anywhere == "torch":
        torch.compiler.reset()
        model = torch.compile(model, backend="eager", fullgraph=True)
        results = [model.train(mode)(torch.tensor(X)) for mode in (False, True)]
    elif anywhere == "jax":
        results = [
            jax.jit(model.apply, static_argnames="training")(X, training=mode)[0]
            for mode in (False, True)
        ]
    else:
        results = [model(X, training=mode) for mode in (False, True)]
    np.testing.assert_allclose(results, [2 * X + X[0], 0 * X])


def test_a_call_that_is_written_out_in_the_parent_says_so():
    model = lower(Parent(lambda noisy, x: noisy(x, 3), Noisy()), "torch").eval()
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(model(X), 3 * X)
    model.noisy.register_forward_hook(lambda *_: None)
    with pytest.warns(ModelWarning, match="hooks do not run"):
        model(X)
    model.noisy = lower(Parent(lambda noisy, x: noisy(x, 2), Noisy()), "torch").noisy
    with pytest.raises(SpecError, match="its Noisy is in another mode"):
        model(X)
    model.noisy = nn.Identity()
    with pytest.raises(SpecError, match="cannot be replaced with a Identity"):
        model(X)


def test_a_plain_method_that_reads_a_childs_mode_says_so():
    model = lower(Parent(lambda noisy, x: noisy.halved(x), Noisy()), "torch")
    np.testing.assert_allclose(model(X), X / 2)
    model.noisy.eval()
    with pytest.raises(SpecError, match="in another mode"):
        model(X)


def test_a_child_that_only_works_inlined_still_does():
    class Parts(Layer):
        def forward(self, x, unused=None):
            return [x, 2 * x]

    model = lower(Parent(lambda parts, x: sum(parts(x)), Parts()), "numpy")
    np.testing.assert_allclose(model(X), 3 * X)


def test_a_flag_named_trainable_may_record_a_real_freeze():
    class Frozen(native(Dense, "torch")):
        def __init__(self):
            super().__init__(3, 3)
            self.trainable = False
            self.requires_grad_(self.trainable)

    with pytest.warns(ModelWarning, match="would freeze nothing"):
        assert not Frozen().weight.requires_grad
    model = lower(Dense(3, 3), "torch").requires_grad_(False)
    model.trainable = False
    assert model.trainable is False


def test_a_child_that_a_sequence_would_not_call_is_pointed_out():
    with pytest.warns(ModelWarning, match="will not call the new child 'head'"):
        lower(Sequential([Dense(3, 3)]), "torch").add_module("head", nn.ReLU())
    with warnings.catch_warnings(action="error"):
        lower(Dense(3, 3), "torch").add_module("head", nn.ReLU())


def test_a_tf_module_that_gets_no_mode_is_pointed_out():
    class Doubles(tf.Module):
        def __call__(self, x, training=False):
            return x * (1 + training)

    model = lower(Sequential([Dropout(0.5), Sequential([Dense(3, 3)])]), "tensorflow")
    model.layers[0] = Doubles()
    with warnings.catch_warnings(action="error", category=ModelWarning):
        np.testing.assert_allclose(model(X, training=True), model(2 * X), 1e-6)
    model.layers[1].layers[0] = Doubles()
    with pytest.warns(ModelWarning, match=r"at layers\.1: its Doubles at layers\.0 gets no train"):
        model(X, training=True)
