"""What a method may take and return, and how a parent calls it."""

import collections
import dataclasses
import re
from typing import Optional

import numpy as np
import pytest
from signatures import Cache, Cell, Decoder

from isolayer.backends import lower
from isolayer.layers import Dense, MultiHeadAttention, Sequential
from isolayer.spec import Layer, SpecError, Tensor, ops, shaped, static
from isolayer.spec.ir.graph import Call
from isolayer.spec.tracing.tracer import trace

X = np.arange(6.0).reshape(2, 3)


class Calling(Layer):
    action: object = static()
    inner: Layer

    @shaped("batch 3")
    def forward(self, x, squash: bool = False):
        return self.action(self.inner, x, squash)


def calling(action, inner=None):
    return Calling(action, inner or Cell())


def calls_in(spec):
    graph = next(iter(trace(spec).methods[spec]["forward"].graphs.values()))
    return [node for node in graph.nodes if isinstance(node, Call)]


def test_nests_keep_their_containers():
    model = lower(Decoder(), "numpy")
    batch = {"pixels": np.uint8([0, 255]), "x": X}
    first = model(batch)
    assert list(first) == ["logits", "past", "extras"]
    assert [type(cache) for cache in first["past"]] == [Cache, Cache]
    assert first["extras"] == [first["logits"].sum(), None]

    x = X + np.array([[200], [455]]) / 256
    for cell in model.cells:
        x = np.tanh((2 * x @ cell.mix.weight + cell.mix.bias) / 2)
    assert np.allclose(first["logits"], x)
    as_lists = [[*cache] for cache in first["past"]]
    again = model(collections.OrderedDict(batch), as_lists)["logits"]
    assert np.array_equal(again, model(batch, first["past"])["logits"])
    assert not np.allclose(again, x)


def test_annotations_and_defaults_say_what_an_argument_is():
    class Many(Layer):
        @shaped("n")
        def forward(
            self,
            x: Tensor,
            a: "float",
            b=0.5,
            c: Optional[float] = None,  # noqa: UP045
            d: float = 1,
            k: int | None = None,
            negate=False,
        ):
            y = x[:k] * a + b + (0 if c is None else c) + d
            return -y if negate else y

    model = lower(Many(), "numpy")
    assert model([1, 2], 2).tolist() == [3.5, 5.5]
    assert model([1, 2], np.float32(2), 0, 10, 0, k=1, negate=True).tolist() == [-12]


def test_an_argument_with_a_shape_string_is_a_tensor_whatever_its_annotation():
    class Masked(Layer):
        @shaped("n", "n", "bool[n]")
        def forward(self, x, scale: float, keep: bool):
            return x * scale * keep

    assert lower(Masked(), "numpy")([1, 2], [3, 4], [True, False]).tolist() == [3, 0]


def test_a_forward_without_shaped_takes_a_nest_from_its_child():
    spec = Sequential([Decoder(), lambda outputs: outputs["logits"]])
    batch = {"x": X, "pixels": [1, 2]}
    model = lower(spec, "numpy")
    assert np.array_equal(model(batch), model.layers[0](batch)["logits"])


class Unshaped(Layer):
    action: object = static()

    def forward(self, xs, mask=None, squash: bool = False):
        return self.action(xs, squash)


def appending(xs, squash):
    xs.append(xs[0] + 1)
    return xs[0]


def writing(xs, squash):
    xs[0][0] = 7
    return xs[0]


@pytest.mark.parametrize(
    ("action", "is_called", "expected"),
    [
        (lambda xs, squash: {"y": ops.tanh(xs[0]) if squash else xs[0]}, True, X),
        (lambda xs, squash: [xs[0], len(xs)], False, X),
        (appending, False, X + 1),
        (writing, False, [[7, 7, 7], [3, 4, 5]]),
    ],
)
def test_a_child_without_shaped_is_called_unless_that_would_change_its_meaning(
    action, is_called, expected
):
    def parent(inner, x, squash):
        xs = [ops.copy(x)]
        result = inner(xs, squash=squash)
        return xs[-1], result["y"] if isinstance(result, dict) else x

    spec = calling(parent, Unshaped(action))
    assert bool(calls_in(spec)) == is_called
    assert np.array_equal(lower(spec, "numpy")(X)[0], expected)


@dataclasses.dataclass
class Output:
    y: Tensor


@pytest.mark.parametrize(
    ("action", "fragments"),
    [
        (
            lambda cell, x, _: cell(x, (x, x, x)),
            ("state is (float[x.shape[0], 3], ", "be (float[batch, 3], float[batch, 3])", "Pass"),
        ),
        (lambda cell, x, _: cell(x, {"h": x, "c": x}), ("state is {'h': float[", "@shaped")),
        (lambda cell, x, _: cell(x, x), ("state is float[", "should be (")),
        (lambda cell, x, _: cell(x, (x, None)), (", None)", "should be (")),
        (lambda cell, x, _: cell((x, x)), ("x is (float[", "one tensor, float[batch, 3]")),
        (lambda cell, x, _: cell(x, (x, x[:, :2])), ("state.1 has shape", "[batch, 3]")),
        (lambda cell, x, _: cell(x, squash=x.sum() > 0), ("squash is a flag", "bool[]")),
        (lambda cell, x, _: cell(x, temperature=x), ("temperature has shape", "[]")),
        (lambda cell, x, _: cell(x, temperature=True), ("temperature has dtype bool",)),
    ],
)
def test_a_wrong_call_names_both_types_and_the_line(action, fragments):
    with pytest.raises(SpecError, match=re.escape("at test_signatures.py:")) as caught:
        trace(calling(action))
    assert all(each in str(caught.value) for each in fragments), caught.value


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda *_: {"a": None, "b": []}, "Return a tensor"),
        (lambda cell, x, _: {"a": x, 1: x}, "only strings, or only ints"),
        (lambda cell, x, _: [Output(x)], "result 0 is the dataclass Output.*NamedTuple"),
    ],
)
def test_what_cannot_be_returned(action, message):
    with pytest.raises(SpecError, match=message):
        trace(calling(action))


def test_a_result_that_differs_from_one_trace_to_the_next_is_refused():
    keys = iter("abcdefgh")
    with pytest.raises(SpecError, match="each time it runs"):
        trace(calling(lambda cell, x, _: {next(keys): 2 * x}))


def test_a_method_may_not_change_the_containers_that_it_is_given():
    class Popping(Layer):
        @shaped({"x": "n", "y": "n"})
        def forward(self, batch):
            return batch.pop("y")

    with pytest.raises(SpecError, match=r"changes what its argument batch holds.*copy"):
        trace(Popping())


def unannotated(self, x): ...


def undecided(self, x, flag: bool | None = None): ...


@pytest.mark.parametrize(
    ("shapes", "function", "message"),
    [
        (("n", 3), unannotated, "one string for each tensor"),
        ((("n", 3),), unannotated, "one string for each tensor"),
        (([],), unannotated, "one string for each tensor"),
        ((lambda self: 3,), unannotated, "declares x as 3"),
        (({"a.b": "n", "a": {"b": "n"}},), unannotated, "tell its tensors apart"),
        (("uint4[n]",), unannotated, "such as uint8"),
        (("broadcast float[a? b?]",), unannotated, "only one axis"),
        (("broadcast float[... n]",), unannotated, "no other argument says what `...` is"),
        (("n",), undecided, "default True or False"),
    ],
)
def test_bad_declarations(shapes, function, message):
    with pytest.raises(SpecError, match=message):
        trace(type("Bad", (Layer,), {"forward": shaped(*shapes)(function)})())


def test_twins_whose_shapes_are_computed_stay_apart():
    class Summing(Layer):
        count: int = static()

        @shaped(lambda self: ["n"] * self.count)
        def forward(self, xs):
            return sum(xs)

    class Both(Layer):
        two: Layer = Summing(2)
        three: Layer = Summing(3)

        @shaped("n")
        def forward(self, x):
            return self.two([x, x]) + self.three([x, x, x])

    assert lower(Both(), "numpy")([1.0]).tolist() == [5]


def test_a_flag_can_be_part_of_a_requirement():
    class Needy(Layer):
        @shaped("n", "n")
        def forward(self, x, past=None, use_past: bool = False):
            ops.require(past is not None or not use_past, "use_past needs a past.")
            return x + past if use_past else x

    model = lower(Needy(), "numpy")
    assert model([1], [2], True).tolist() == [3]
    with pytest.raises(SpecError, match="needs a past"):
        model([1], use_past=True)


def test_a_parent_may_pass_a_narrow_mask_but_no_wrong_one():
    def attending(shape):
        def action(attention, x, _):
            return attention(ops.ones((2, 5, 4)) * x.sum(), mask=ops.ones(shape, bool))

        return calling(action, MultiHeadAttention(4, heads=2))

    for shape in [(5, 5), (2, 1, 1, 5), (2, 5, 5), (1, 2, 5, 5), (5,)]:
        assert lower(attending(shape), "numpy")(X).shape == (2, 5, 4)
    for shape in [(3, 5, 5), (2, 3, 1, 5), (5, 4), (1, 1, 1, 5, 5)]:
        with pytest.raises(SpecError, match=r"mask has shape .* should broadcast to"):
            trace(attending(shape))


def test_a_list_of_numbers_is_still_one_tensor():
    spec = calling(lambda dense, x, _: dense([[1.0, 2.0]]), Dense(2, 1))
    assert lower(spec, "numpy")(X).shape == (1, 1)
