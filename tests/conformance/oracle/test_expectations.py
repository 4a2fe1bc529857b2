"""Tolerances, near ties and finite differences. No framework takes part."""

import itertools

import numpy as np
import pytest

from isolayer.conformance import Case
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import expect, gradient_sources
from isolayer.conformance.oracle.noise import STRONG_NOISE
from isolayer.spec import SpecError, ops


def expected(function, x, precision="float32", **options):
    traced = TracedSpec(as_layer(function, "n"))
    case = traced.rounded(traced.checked(Case({"a": x})), precision)
    return expect(traced, case, precision, gradient_sources(traced, case), **options)


@pytest.mark.parametrize(
    ("x", "skipped"),
    [([1, 1], None), ([0.1, 0.1], None), ([0.1, 0.2], None), ([0.1, 0.10000002], "undecided")],
)
@pytest.mark.parametrize("before", [lambda x: x * 3, ops.tanh])
def test_an_exact_tie_is_judged_and_a_near_tie_is_not(before, x, skipped):
    assert expected(lambda x: ops.keep_top_k(before(x), 1), x).values_skipped == skipped


@pytest.mark.parametrize(
    ("function", "skipped"),
    [
        (ops.relu, None),
        (lambda x: ops.where(x > 0, x, 0), None),
        (lambda x: ops.where(x > 0, x + 1, 0), "undecided"),
    ],
)
def test_near_a_kink_only_the_gradient_is_undecided_and_near_a_step_both(function, skipped):
    found = expected(lambda x: function(x * 3e3 - 300), [0.1, 0.10005])
    assert (found.values_skipped, found.gradients_skipped) == (skipped, "undecided")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.floor(x * 2.5), [2, 0.3]),
        (lambda x: ops.argmax(ops.mean(ops.reshape(x, (2, 3)), -1)), [1, 0, 0, 2, -1, 0]),
        (lambda x: ops.max(ops.tanh(x)), [30, 40]),
        (lambda x: ops.where(x > 1, -np.inf, ops.sin(x)), [0.3, 2]),
        (lambda x: ops.stop_gradient(ops.clip(x * 3, 0, 0.3)) + (x + 1e3 - 1e3), [0.1, 0.2]),
    ],
    ids=["one exact entry", "equal exact sums", "an idle flip", "a chosen infinity", "a held clip"],
)
def test_what_rounding_cannot_change_is_judged(function, x):
    assert expected(function, x).gradients_skipped is None


def test_a_tie_after_rounding_is_held_until_a_backend_breaks_it():
    traced = TracedSpec(as_layer(lambda x: ops.argmax(ops.cumsum(ops.sin(x))), "n"))
    case = traced.checked(Case({"a": [0.3, 0]}))
    assert expect(traced, case).values_skipped is None
    assert expect(traced, case, level=STRONG_NOISE).values_skipped == "undecided"


@pytest.mark.parametrize(
    ("function", "x", "skipped"),
    [
        (ops.layer_norm, [1e3, 1e3 + 1], None),
        (ops.layer_norm, [1e8, 1e8], "undecided"),
        (ops.layer_norm, [np.inf, 1], "undecided"),
        (lambda x: ops.exp(x) != 0, [-60], None),
        (lambda x: ops.exp(x) != 0, [-95], "undecided"),
        (lambda x: ops.gelu(x) != 0, [-2], None),
        (lambda x: ops.gelu(x) != 0, [-9], "undecided"),
        (ops.signbit, [-0.0], None),
        (lambda x: ops.signbit(ops.cumsum(x)), [-0.0], "undecided"),
    ],
)
def test_what_is_not_defined_is_excused(function, x, skipped):
    traced = TracedSpec(as_layer(function, "n"))
    assert (
        expect(traced, traced.checked(Case({"a": x})), level=STRONG_NOISE).values_skipped == skipped
    )


def test_holding_the_ties_of_a_choice_leaves_the_rest_undecided():
    traced = TracedSpec(
        as_layer(lambda x: ops.layer_norm(ops.exp(x)) + ops.argmax(ops.sin(x)), "n")
    )
    held = STRONG_NOISE._replace(holds_ties=True)
    found = [expect(traced, traced.checked(Case({"a": [x, x]})), level=held) for x in (0.3, 18.3)]
    assert [each.values_skipped for each in found] == [None, "undecided"]


def test_and_the_sign_of_a_computed_zero():
    traced = TracedSpec(as_layer(lambda x: ops.signbit(ops.flip(ops.cumsum(x))), "n"))
    case = traced.checked(Case({"a": [-0.0]}))
    assert (
        expect(traced, case, level=STRONG_NOISE._replace(holds_ties=True)).values_skipped
        == "undecided"
    )


def test_the_tolerance_follows_the_conditioning_and_the_dtype():
    def tolerance(function, precision="float32"):
        return expected(function, [0.1, 0.7], precision).outputs[0].tolerance.max()

    assert tolerance(lambda x: x + 0.3) < 1e-5 < 1e-4 < tolerance(lambda x: (x + 1000.3) - 1000)
    by_dtype = [tolerance(ops.exp, name) for name in ("float64", "float32", "float16", "bfloat16")]
    assert all(4 * a < b for a, b in itertools.pairwise(by_dtype))


def test_one_huge_entry_does_not_excuse_the_others():
    [target] = expected(lambda x: ops.where(x < 3, x * 0.1, -1e9), [1, 2, 3]).outputs
    assert Verdict().compare(np.float32([0.1, 0.2, -1e9]), target) is None
    assert "at [1] is 0.21" in Verdict().compare(np.float32([0.1, 0.21, -1e9]), target)


def test_a_random_number_in_a_method_cannot_widen_the_tolerance():
    rng = np.random.default_rng(0)
    with pytest.raises(SpecError, match="other numbers each time"):
        expected(lambda x: x + rng.random(), [1], level=STRONG_NOISE)


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (lambda x: x * ops.stop_gradient(x), [2, 2, 0]),
        (ops.max, [0.5, 0.5, 0]),
        (lambda x: ops.sort(x)[1], [1, 0, 0]),
        (lambda x: ops.relu(x) + ops.floor(x), [1, 1, 0]),
        (ops.custom_gradient(lambda g, y, x: 7 * g)(ops.round), [7, 7, 7]),
    ],
)
def test_finite_differences_hold_stopped_values_and_choices_fixed(function, gradient):
    found = expected(lambda x: ops.sum(function(x)) ** 2 + ops.sum(function(x)), [2, 2, 0])
    [slope], total = found.slopes.values(), (np.sqrt(1 + 4 * found.outputs[0].values) - 1) / 2
    by_hand = found.upstream[0] * (2 * total + 1) * np.dot(gradient, slope.direction)
    assert slope.value == pytest.approx(by_hand, rel=1e-6)


def test_a_cubic_term_is_within_the_uncertainty_of_a_finite_difference():
    [slope] = expected(ops.prod, [0, 0, 0]).slopes.values()
    assert 0 < abs(slope.value) <= slope.uncertainty


def test_the_gradient_of_an_infinity_that_a_fused_op_passes_by_is_excused():
    traced = TracedSpec(as_layer(lambda x: ops.spline(ops.cosh(x), [0], [0], [0], 3)[1], "n"))
    found = expect(traced, traced.checked(Case({"a": [1e3, 1]})), level=STRONG_NOISE)
    assert (found.values_skipped, found.gradients_skipped) == (None, "undecided")


def test_the_slope_in_an_activations_far_tail_may_be_zero():
    [target] = expected(ops.gelu, [-11]).gradients.values()
    assert 0 < abs(target.values) < target.tolerance < 1e-4


def test_a_recheck_allows_for_a_product_whose_terms_are_each_flushed_to_zero():
    [y] = expected(lambda x: x @ x, np.full(50, 1e-19), level=STRONG_NOISE).outputs
    assert np.finfo(np.float32).tiny < y.values < y.tolerance < 1e-34
