"""`path_names` and `path_aliases` in a spec: its paths, its edits and its errors."""

# ruff: noqa: RUF012

import dataclasses
import pickle

import numpy as np
import pytest
from renamed_specs import Chain, Head, Named, Odd, Tied

from isolayer import (
    Layer,
    Trainable,
    child,
    freeze,
    init,
    lower,
    ops,
    replace,
    shaped,
    state,
    static,
    trainable,
    with_lora,
    with_masks,
)
from isolayer.conformance.cases.variations import static_paths
from isolayer.layers import Dense
from isolayer.spec import SpecError
from isolayer.spec.editing import replace_all
from isolayer.spec.structure import array_fields, structure_of


def trained(spec):
    return {path for path, field in array_fields(spec).items() if field.role == "trainable"}


def test_replace_goes_by_path():
    spec = Chain([Odd(), ops.relu, Named({"my-key": Dense(3, 3)})])
    changes = {"0.1": np.eye(3), "0.0.bias": [1, 2, 3], "1": Dense(3, 3), "2.my-key.bias": None}
    fields = array_fields(replace_all(spec, changes))
    np.testing.assert_equal(fields["0.1"].initial, np.eye(3))
    np.testing.assert_equal(fields["0.0.bias"].initial, [1, 2, 3])
    assert (fields["0.1"].mask, "1.weight" in fields) == ("0.my-mask", True)
    assert "2.my-key.bias" not in fields
    assert "2.my-key.n_in" in static_paths(spec)
    with pytest.raises(SpecError, match=r"nothing at '0\._1'.* 0\.lambda,"):
        replace(spec, "0._1", np.eye(3))
    with pytest.raises(SpecError, match=r"^0\.0\.bias lies in something that is replaced too"):
        replace_all(spec, {"0": Odd(), "0.0.bias": None})


def test_a_container_with_no_name_is_replaced_by_its_attribute():
    shared = Dense(3, 3)
    spec = replace(Chain([shared, shared]), "1.bias", None)
    assert [*array_fields(spec)] == ["0.weight"]
    assert len(array_fields(replace(spec, "layers", [Dense(3, 3), Dense(3, 3)]))) == 4


def test_what_edits_add_is_named_for_the_path():
    spec = with_lora(with_masks(Chain([Odd()]), "0.lambda"), 1, only="*.lambda")
    assert trained(spec) == {"0.lambda_a", "0.lambda_b"}
    assert array_fields(spec)["0.lambda"].mask == "0.lambda_mask"
    spec = pickle.loads(pickle.dumps(replace(spec, "0.lambda_b", [[1, 2, 3]])))
    np.testing.assert_equal(array_fields(spec)["0.lambda_b"].initial, [[1, 2, 3]])
    assert trained(freeze(spec, "0.lambda_a")) == {"0.lambda_b"}
    with pytest.raises(SpecError, match=r"0\.lambda already has an adapter"):
        with_lora(spec, 1, only="0.lambda")


def test_edits_take_an_alias_and_keep_it():
    spec = Chain([Tied()])
    assert trained(freeze(spec, "0.head")) == {"0.body.0.bias"}
    assert trained(with_lora(spec, 1, "0.head.weight")) == {
        "0.body.0.weight_a",
        "0.body.0.weight_b",
    }
    edited = freeze(replace(spec, "0.head.weight", np.eye(3)))
    np.testing.assert_equal(array_fields(edited)["0.body.0.weight"].initial, np.eye(3))
    assert dict(structure_of(edited.layers[0]).path_aliases) == Tied.path_aliases


def test_an_alias_leaves_with_its_optional_array():
    spec = replace(Tied(), "head.bias", None)
    assert [*dict(structure_of(spec).path_aliases)] == ["head.weight"]


def test_lost_gradients_go_by_path():
    class Unused(Layer):
        path_names = {"_0": "0", "layers": ""}
        _0: Trainable = trainable("", default=1.0)
        layers = child(lambda self: {"a": Head()})

        def forward(self, x):
            return x

    class Excused(Unused):
        without_gradient = ("0", "layers.a")

    with pytest.warns(UserWarning, match=r"trainables '0', 'a\.bias'"):
        lower(Unused(), "numpy")
    assert [*state(lower(Excused(), "numpy"))] == ["0", "a.bias"]


@dataclasses.dataclass
class Tables:
    names: object = None
    aliases: object = None

    def spec(self):
        class Model(Layer):
            path_names, path_aliases = self.names, self.aliases
            n: int = static(default=3)
            gain: Trainable = trainable("n", default=init.ones)
            one = child(lambda self: Head())
            many = child(lambda self: [Head(), Head()])

        return Model()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (Tables([("gain", "0")]), "Give a dict of strings"),
        (Tables({"gain": 0}), "Give a dict of strings"),
        (Tables({"gains": "0"}), "neither an array nor a child. Choose among: gain, one, many"),
        (Tables({"n": "0"}), "neither an array nor a child"),
        (Tables({"gain": "a.b"}), "leave out the dots"),
        (Tables({"gain": ""}), "only for a list or dict of layers"),
        (Tables({"one": ""}), "only for a list or dict of layers"),
        (Tables({"gain": "one"}), "both 'gain' and 'one' the path 'one'"),
        (Tables({"gain": "1", "many": ""}), r"both 'gain' and 'many\.1' the path '1'"),
        (Tables({"gain": "one", "one": "two"}), "another member's attribute"),
        (Tables({"gain": "_stream"}), "their own use"),
        (Tables(aliases=("a", "gain")), "Give a dict of strings"),
        (Tables(aliases={"a": "one.weight"}), r"no array.*There are: one\.bias"),
        (Tables(aliases={"a": "one"}), "no array"),
        (Tables(aliases={"a": "b", "b": "gain"}), "no array"),
        (Tables({"gain": "0"}, {"a": "gain"}), "no array"),
        (Tables(aliases={"a..b": "gain"}), "Give a path"),
        (Tables(aliases={"gain": "gain"}), "already part of this layer"),
        (Tables(aliases={"one.bias": "gain"}), "already part of this layer"),
        (Tables(aliases={"many.0": "gain"}), "already part of this layer"),
        (Tables(aliases={"gain.a": "one.bias"}), "'gain' is already part of this layer"),
        (Tables(aliases={"a": "gain", "a.b": "one.bias"}), "lies inside"),
    ],
)
def test_a_bad_table_is_refused(tables, message):
    with pytest.raises(SpecError, match=message):
        tables.spec()


def test_an_alias_may_repeat_a_childs_but_not_contradict_it():
    class Outer(Layer):
        path_aliases = {"inner.head.weight": "inner.body.0.weight", "w": "inner.head.weight"}
        inner = child(lambda self: Tied())

    class Wrong(Outer):
        path_aliases = {"inner.head.weight": "inner.head.bias"}

    assert dict(structure_of(Outer()).path_aliases) == {"w": "inner.body.0.weight"}
    with pytest.raises(SpecError, match="already part of this layer"):
        Wrong()


def test_a_field_or_a_method_of_either_name_is_its_own():
    class Fields(Layer):
        path_names: tuple
        path_aliases: str = "x"
        gain: Trainable = trainable("", default=2.0)

        def forward(self, x):
            return self.gain * x * len(self.path_names)

    class Methods(Layer):
        @property
        def path_names(self):
            return 3

        @shaped("n")
        def path_aliases(self, x):
            return x * self.path_names

    assert lower(Fields(("a", "b")), "numpy")([1]) == [4]
    assert lower(Methods(), "numpy").path_aliases([1]) == [3]
