import subprocess
import sys

import numpy as np
import pytest
import specimens

from isolayer.backends import lower, state
from isolayer.conformance import check
from isolayer.conformance.cases import Case, draw_cases
from isolayer.conformance.comparing import difference
from isolayer.conformance.oracle import expect
from isolayer.conformance.running import check_all
from isolayer.conformance.trials import as_layer
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import Layer, SpecError, ops, shaped
from isolayer.spec.tracer import trace

SPECS = {
    "methods": specimens.Classifier(4),
    "constants": specimens.Offset(),
    "shared state": specimens.shared_centre(),
    "padded softmax": as_layer(
        lambda x, pad: ops.softmax(x * 3 + ops.where(pad, -1e9, 0)), "... 3", "bool[... 3]"
    ),
    "large k": Sequential([TopK(k=100)]),
}


@pytest.mark.parametrize(
    ("seed", "examples"),
    [(0, 5), *(pytest.param(seed, 40, marks=pytest.mark.slow) for seed in (1, 2, 3))],
)
def test_every_feature_of_a_spec_agrees(seed, examples):
    for report in check_all(SPECS, None, seed, examples, "auto"):
        assert report.ok, str(report)


def cases(spec, seed=0):
    return list(draw_cases(trace(spec), state(lower(spec, "numpy")), 25, seed))


def test_cases_cover_masks_shapes_modes_and_methods():
    drawn = cases(specimens.SparseDense(4, 3))
    assert {0, 1} < {case.fields["mask"].mean() for case in drawn}
    assert {1, 2, 3} <= {case.arguments["x"].ndim for case in drawn}
    assert any(case.arguments["x"].size == 0 for case in drawn)
    assert any(case.fields["weight"][~case.fields["mask"]].any() for case in drawn)
    assert {case.training for case in cases(specimens.Centre(2))} == {False, True}
    forms = {
        (case.method, case.arguments.get("shift") is None)
        for case in cases(specimens.Classifier(4))
    }
    assert forms == {("forward", True), ("forward", False), ("loss", True), ("strongest", True)}


def test_a_seed_repeats_the_cases():
    def weights(seed):
        return [case.fields["weight"].tobytes() for case in cases(Dense(2, 2), seed)]

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    ("x", "is_decided"), [([1, 1], True), ([0.1, 0.2], True), ([0.1, 0.1000001], False)]
)
def test_an_exact_tie_is_judged_and_a_near_tie_is_not(x, is_decided):
    spec = as_layer(lambda x: ops.keep_top_k(x * 3, 1), "n")
    case = Case("forward", False, {"a": np.float32(x)}, {}, True, 0)
    assert expect(spec, case).is_decided == is_decided


def test_the_tolerance_follows_the_conditioning():
    case = Case("forward", False, {"a": np.float32([0.1, 0.7])}, {}, True, 0)
    benign, cancelling = (
        expect(as_layer(function, "n"), case).outputs[0].tolerance.max()
        for function in (lambda x: x + 0.3, lambda x: (x + 1000.3) - 1000)
    )
    assert benign < 1e-4 < 1e-3 < cancelling


def test_one_huge_entry_does_not_excuse_the_others():
    spec = as_layer(lambda x: ops.where(x < 3, x * 0.1, -1e9), "n")
    [target] = expect(
        spec, Case("forward", False, {"a": np.float32([1, 2, 3])}, {}, True, 0)
    ).outputs
    assert difference(np.float32([0.1, 0.2, -1e9]), target) is None
    assert "at [1] is 0.21" in difference(np.float32([0.1, 0.21, -1e9]), target)


def test_a_random_number_in_a_method_cannot_widen_the_tolerance():
    rng = np.random.default_rng(0)
    with pytest.raises(SpecError, match="other numbers each time"):
        check(as_layer(lambda x: x + rng.random(), "n"), ["jax"])


class TwoFaced(Layer):
    """The reference has real sizes, and the tracer symbolic ones, so this disagrees with itself."""

    @shaped("n")
    def forward(self, x):
        return x + isinstance(x.shape[0], int)


def test_a_failure_has_a_script_that_reproduces_it(tmp_path):
    report = check(TwoFaced(), ["torch"], examples=3)
    failure = report.failures[0]
    assert (report.ok, failure.check, failure.backend, failure.field) == (
        False,
        "values",
        "torch",
        None,
    )
    done = subprocess.run(
        [sys.executable, "-c", failure.script], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 1
    assert " ".join(failure.message.split()) in " ".join(done.stdout.split()), done.stderr


def test_a_check_that_judged_nothing_is_not_a_pass():
    spec = as_layer(lambda x: ops.log(-x * x - 1), "batch 3")  # but for the empty batch
    [report] = check_all({"undefined": spec}, ["jax"], 0, 5, "auto")
    assert (report.ok, report.failures) == (False, [])
    assert "not judged" in str(report)


def test_a_process_that_dies_is_reported():
    [report] = check_all(
        {"dense": Dense(1, 1)}, ["jax"], 0, 1, "auto", maker=lambda *_: sys.exit(7)
    )
    assert not report.ok
    assert "jax could not run: its process ended with code 7" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": ["mxnet"]}, "not a backend"),
        ({"backends": ["numpy"]}, "is the reference"),
        ({"examples": 0}, "examples=0"),
        ({"kernels": "x"}, "kernels='x'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SpecError, match=message):
        check(Dense(1, 1), **options)
