import hypothesis
import numpy as np
import pytest
import specimens

from isolayer.backends import load, lower
from isolayer.conformance import strategies
from isolayer.conformance.cases.arrays import LAYOUTS, laid_out
from isolayer.conformance.cases.generator import draw_cases
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.layers import Dense, Embedding, Sequential, TopK

quick = hypothesis.settings(max_examples=20, derandomize=True, database=None, deadline=None)


def cases(spec, seed=0, **domains):
    return list(draw_cases(TracedSpec(spec, seed), 25, domains))


def test_cases_cover_shapes_masks_inputs_and_strides():
    drawn = cases(specimens.SparseDense(4, 3))
    inputs, fields = [c.arguments["x"] for c in drawn], [c.fields for c in drawn[1:]]
    assert {0, 1, 3, 33} <= {len(x) for x in inputs}
    assert {1, 2, 3} <= {x.ndim for x in inputs}
    assert {0, 1} < {f["mask"].mean() for f in fields}
    assert any(f["mask"].any() and not f["mask"].any(1).all() for f in fields)
    assert any(f["weight"][~f["mask"]].any() for f in fields)
    inputs = [x for x in inputs if x.size > 8]
    assert any(x.min() > 1000 for x in inputs)
    assert any(np.abs(x).max() < 0.01 for x in inputs)
    assert any(len(np.unique(x)) <= 5 and 0 in x for x in inputs)
    assert {case.layout for case in drawn} == set(LAYOUTS)
    assert {case.training for case in drawn} == {False, True}


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_changes_only_the_strides(layout):
    x = np.tile(np.arange(3.0), (2, 1))
    assert np.array_equal(laid_out(x, layout), x)
    assert laid_out(x, layout).strides != x.strides


def test_cases_cover_methods_and_optional_arguments():
    forms = {(c.method, c.arguments.get("shift") is None) for c in cases(specimens.Classifier(4))}
    assert forms == {("forward", True), ("forward", False), ("loss", True), ("strongest", True)}


def test_a_seed_repeats_the_cases():
    def weights(seed):
        return [case.fields["weight"].tobytes() for case in cases(Dense(2, 2), seed)[1:]]

    assert weights(1) == weights(1) != weights(2)


def test_domains_narrow_arguments_fields_and_sizes():
    for case in cases(Dense(2, 2), x=(1, 2), weight=np.abs, **{"...": (2, 3)})[1:]:
        x = case.arguments["x"]
        assert 1 <= x.min() <= x.max() <= 2
        assert set(x.shape) <= {2, 3}
        assert case.fields["weight"].min() >= 0
    drawn = cases(Embedding(1000, 2), indices=(0, 999))
    assert 900 < max(case.arguments["indices"].max(initial=0) for case in drawn) <= 999


@quick
@hypothesis.given(strategies.cases(specimens.Classifier(4), "strongest"))
def test_a_drawn_case_is_one_that_the_model_takes(case):
    model = load(lower(specimens.Classifier(4), "numpy"), case.fields, strict=False)
    assert model.strongest(**case.arguments).shape == case.arguments["x"].shape


@quick
@hypothesis.given(strategies.shapes(Sequential([TopK(k=100, axis=-1)])))
def test_shapes_meet_the_limits(shapes):
    assert shapes["x"][-1] >= 100


@quick
@hypothesis.given(strategies.arrays((2, 3), domain=(0, np.inf)), strategies.arrays((4,), bool))
def test_arrays(x, mask):
    assert (x.shape, x.dtype, mask.shape, mask.dtype) == ((2, 3), np.float32, (4,), bool)
    assert x.min() >= 0
