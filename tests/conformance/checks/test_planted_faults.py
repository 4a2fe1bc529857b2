"""Each planted fault must fail the right check at the right field."""

from collections import Counter

import pytest
from faults import FAULTS

from isolayer.conformance.reports.report import CHECKS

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


def test_each_check_has_faults_on_several_backends():
    backends = Counter(check for check, _ in {(f.check, n.split()[0]) for n, f in FAULTS.items()})
    assert len(FAULTS) >= 30
    assert backends == dict.fromkeys(CHECKS, 3)


@pytest.mark.parametrize("name", FAULTS)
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
