"""Every op record is tested from its own trials, with nothing to add here."""

import numpy as np
import pytest
from programs import RECORDS, TRIALS, records_in

from isolayer.backends import lower
from isolayer.backends.registry import generated_backends
from isolayer.conformance.cases.generator import draw_cases
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.oracle.expectations import expect, gradient_sources
from isolayer.spec import ops
from isolayer.spec.ops.record import OPS

SPECS = {name: as_layer(trial.call, *trial.shapes) for name, trial in TRIALS.items()}


@pytest.mark.parametrize("name", SPECS)
def test_every_backend_agrees_with_the_reference(checked, name):
    # Ordinary numbers and tied ones, in one shape: each shape costs JAX a compilation.
    cases = list(draw_cases(TracedSpec(SPECS[name]), 3, {}))[::2]
    report = checked(
        SPECS[name], checks=["values", "gradients", "sparsity"], examples=0, cases=cases
    )
    assert not report.failures, str(report)
    assert all(result.judged for result in report.results if result.check == "values")


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_every_check_passes(checked, name):
    report = checked(SPECS[name], enlarges=False)
    assert report.ok, str(report)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_record_is_complete(op):
    assert len(op.pullbacks) == len(op.operands)
    assert op.plain or set(op.spellings) == {backend.name for backend in generated_backends()}


@pytest.mark.parametrize("op", RECORDS, ids=lambda op: op.name)
def test_a_records_trials_use_it(op):
    assert any(op in records_in(as_layer(trial.call, *trial.shapes)) for trial in op.trials)


@pytest.mark.parametrize("name", SPECS)
def test_pullbacks_match_finite_differences(name):
    subject = TracedSpec(SPECS[name])
    for case in draw_cases(subject, 3, {}):
        expected = expect(subject, case, probed=gradient_sources(subject, case))
        for source, slope in expected.slopes.items() if not expected.gradients_skipped else ():
            got = np.sum(expected.gradients[source].values * slope.direction)
            assert got == pytest.approx(slope.value, rel=1e-5, abs=1e-5 + slope.uncertainty)


def test_the_public_functions_are_those_listed():
    functions = {name for name, member in vars(ops).items() if callable(member)}
    assert functions == set(ops.__all__) - {"random"}


def test_an_op_outside_a_model_says_how_to_make_one():
    with pytest.raises(Exception, match="lower"):
        ops.relu(np.ones(3))
    assert lower(as_layer(ops.relu, "n"), "numpy")([-1, 2]).tolist() == [0, 2]
