"""What `check` and `doctor` make of GPU kernels. The workers pretend to have a GPU."""

import subprocess
import sys

import pytest
from frameworks import INSTALLED
from installed import needs, needs_a_framework

from isolayer.cli import doctor, main
from isolayer.conformance import check
from isolayer.layers import MaskedDense
from isolayer.spec import init

SPEC = MaskedDense(5, 3, init.bernoulli(0.5), "tanh")
QUICKLY = {"checks": ["values", "kernels"], "examples": 1}
backends = pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(b, marks=pytest.mark.slow) for b in ("jax", "tensorflow"))]
)


@pytest.fixture
def pretending(tmp_path, monkeypatch):
    """A worker takes its parent's search path, and Python runs `sitecustomize` from there."""

    def pretend(**options):
        source = f"import pretend_gpu\npretend_gpu.in_a_worker(**{options})"
        (tmp_path / "sitecustomize.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return pretend


def statuses(report):
    return {result.check: result.status for result in report.results}


@pytest.mark.slow
@backends
def test_a_sound_one_passes(backend, pretending):
    pretending()
    assert statuses(check(SPEC, [backend], **QUICKLY)) == {"values": "passed", "kernels": "passed"}


@backends
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "float16"])
def test_one_that_is_wrong_in_any_dtype_fails(backend, dtype, pretending):
    pretending(wrong_in=dtype)
    report = check(SPEC, [backend], **QUICKLY)
    assert statuses(report) == {"values": "passed", "kernels": "failed"}
    assert f"differs from the plain form for x={dtype}" in report.failures[0].message


@pytest.mark.slow
def test_an_unfit_machine_is_no_pass(pretending):
    pretending(architecture=130)
    report = check(SPEC, ["torch"], **QUICKLY)
    assert (statuses(report), report.ok) == ({"values": "passed", "kernels": "not run"}, False)
    assert "'sm_130' is unknown" in report.results[-1].notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "word", "cause"),
    [
        ({"wrong_in": "bfloat16"}, "FAILED", "differs from the plain form"),
        ({"architecture": 130}, "not run", "upgrade isolayer"),
    ],
)
def test_doctor_fails_and_names_the_cause(options, word, cause, pretending, monkeypatch, capsys):
    needs_a_framework()
    pretending(**options)
    monkeypatch.setattr(doctor, "USES", {"masked_product": doctor.USES["masked_product"]})
    assert main(["doctor"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert " ".join(["masked_product", *[word] * len(INSTALLED)]) in printed
    assert cause in printed


ON_THE_GPU = """
from isolayer.conformance.workers.drivers import second_device
from isolayer.conformance.workers.drivers.torch import Driver
from isolayer.conformance.cases.generator import draw_cases
from isolayer.conformance.workers.executor import Executor, Job
from isolayer.conformance.checks.experiments import Experiment
from isolayer.conformance.oracle.expectations import expect
from isolayer.conformance.cases.traced_spec import TracedSpec
from catalogue import Gate

Driver.prepare()
Driver._gpu, spec, seen_on = second_device.register(), Gate(4), []
case = list(draw_cases(TracedSpec(spec), 2, {}))[-1]
upstream = expect(TracedSpec(spec), case).upstream


def differentiate(*details, real=Driver.differentiate):
    outcome = real(*details)
    seen_on.append(outcome.outputs[0].device.type)
    return outcome


Driver.differentiate = differentiate
with second_device.Active():
    executor = Executor("torch", Job(spec, 0))
    for options in ({"trains": True}, {"moves": True}):
        seen = executor.observe(Experiment(case, upstream, "eager", "auto", **options))
        assert not (seen.error or seen.misplaced), seen.error or seen.misplaced
assert seen_on == ["second", "cpu"], seen_on
"""


@pytest.mark.slow
def test_pytorchs_cases_run_on_the_gpu_and_move_to_the_cpu(monkeypatch):
    """The emulated second device stands for the GPU."""
    needs("torch")
    script = f"import sys; sys.path[:] = {sys.path}\n{ON_THE_GPU}"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
