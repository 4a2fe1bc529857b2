"""Every op record is tested from its own trials, with nothing to add here."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest
from programs import RECORDS, TRIALS, records_in

from isolayer.backends import lower
from isolayer.backends.registry import generated_backends
from isolayer.conformance.cases.generator import draw_cases
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.oracle.expectations import expect, gradient_sources
from isolayer.spec import SpecError, ops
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
    subject, has_gradients, compared = TracedSpec(SPECS[name]), False, 0
    for case in draw_cases(subject, 3, {}):
        sources = gradient_sources(subject, case)
        has_gradients |= bool(sources)
        expected = expect(subject, case, probed=sources)
        for source, slope in expected.slopes.items() if not expected.gradients_skipped else ():
            got = np.sum(expected.gradients[source].values * slope.direction)
            assert got == pytest.approx(slope.value, rel=1e-5, abs=1e-5 + slope.uncertainty)
            compared += 1
    assert compared or not has_gradients, "every case was undecided, so nothing was compared"


def test_every_function_with_an_example_is_exported():
    """An op that the list in spec/ops/__init__.py forgot would be in no page of the manual."""
    documented = {
        member
        for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
        for member in vars(importlib.import_module(found.name)).values()
        if inspect.isfunction(member) and "\n>>> " in (inspect.getdoc(member) or "")
    }
    modules = {ops, ops.fft, ops.linalg, ops.random}
    exported = {getattr(module, name) for module in modules for name in module.__all__}
    assert documented == exported - modules


def test_an_op_outside_a_model_says_how_to_make_one():
    with pytest.raises(SpecError, match=r"ops\.relu works only inside a model.*lower\(spec"):
        ops.relu(np.ones(3))
    assert lower(as_layer(ops.relu, "n"), "numpy")([-1, 2]).tolist() == [0, 2]
