"""Each planted fault must fail the right check at the right field."""

import itertools

import pytest
from faults import FAULTS
from installed import FRAMEWORKS

from isolayer.conformance.checks import CHECKS

USUAL_ONLY = 24  # with no special or large case


def failure_of(checked, name, **options):
    fault, backend = FAULTS[name], name.partition(":")[0]
    report = checked(fault.spec, [backend], maker=fault.maker, **options)
    wanted = fault.check, backend, fault.field
    found = [f for f in report.failures if (f.check, f.backend, f.field) == wanted]
    assert found, str(report)
    assert not report.ok
    assert not any(kind in found[0].message for kind in ("NameError", "SyntaxError"))
    return found[0], {failure.check for failure in report.failures}


def test_each_check_has_a_fault_on_each_framework():
    covered = {(fault.check, name.partition(":")[0]) for name, fault in FAULTS.items()}
    assert covered == set(itertools.product(CHECKS, FRAMEWORKS))


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.promises
def test_its_own_check_catches_it(checked, name):
    failure_of(checked, name, checks=[FAULTS[name].check], examples=USUAL_ONLY, shrinks=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_default_settings_catch_it_and_name_its_op(checked, name):
    (failure, failed), fault = failure_of(checked, name), FAULTS[name]
    assert fault.op is None or failure.op.startswith(f"{fault.op}, in "), str(failure)
    if fault.check not in ("values", "roles"):
        assert "values" not in failed
    if fault.check in ("dtype", "compiled", "kernels"):
        assert failed <= {fault.check, "placement"}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("torch: a wrong eps", "LayerNorm at layers.0, normalization.py:"),
        ("jax: relu has slope 1/2 at 0", "Dense, dense.py:"),
        ("tensorflow: the mean is detached", "return ops.layer_norm(x"),
    ],
)
def test_a_failure_is_small_and_names_its_op_and_line(checked, name, line):
    failure, _ = failure_of(checked, name, checks=[FAULTS[name].check], examples=USUAL_ONLY)
    assert failure.op.startswith(FAULTS[name].op)
    assert line in failure.op
    assert failure.case.arguments["x"].shape[:-1] == (1,)
    assert failure.got.shape == failure.expected.shape
