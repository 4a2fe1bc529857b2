"""`check` finds the usual faults of a user's kernel, with no GPU."""

import re
import runpy
from pathlib import Path

import pytest
from frameworks import INSTALLED
from own_kernels import USES, spec_of

from isolayer.conformance.checks.kernel_code import inspect_kernel
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

TUTORIAL = Path(__file__).parents[3] / "examples/rms_norm.py"
OWN = Path(__file__).parents[2] / "support/own_kernels.py"
ROW = "tl.load(x + at, mask=inside, other=0)"
# Each with its edit of the tutorial's kernel, and what the failure says.
IN_A_RUN = {
    "a missing load mask": (
        (ROW, "tl.load(x + at)"),
        r"reads outside x \(float32\[.*at offset .*\.py:\d+: row = tl.load\(x \+ at\)",
    ),
    "a dropped last block": (
        (
            "Launch(forward, x.size // weight.size",
            "Launch(forward, max(x.size // weight.size // 8 * 8, 1)",
        ),
        r"never writes \[\d+, 0\] of the result",
    ),
    "an entry never written": (
        ("unit * gain, mask=inside", "unit * gain, mask=inside & (at != 2)"),
        r"never writes \[[\d, ]*2\] of the result",
    ),
    "a write to an input": (
        ("    tl.store(y + at,", "    tl.store(x + at, unit, mask=inside)\n    tl.store(y + at,"),
        r"writes \[[\d, ]*\] of x .*which is an input",
    ),
    "a wrong backward": (
        ("(upstream * gain - unit * along)", "(upstream * gain - 0.99 * unit * along)"),
        r"gradient at \[[\d, ]*\] is .*should be",
    ),
    "a size of 1, which Triton makes a constant": (
        ("row * row) / width", "row * row) / width.to(tl.float32)"),
        r"weight=float32\[1\].*no attribute 'to'",
    ),
    "a sum that is not zeroed": ((", zeroed=[dweight]", ""), "holds nothing yet"),
}
IN_THE_CODE = {
    "a reduction in 16 bits": (
        (
            f"{ROW}.to(tl.float32)\n    scale = tl.rsqrt(tl.sum(row * row)",
            f"{ROW}\n    scale = tl.rsqrt(tl.sum(row * row)",
        ),
        r"x=float16\[3, 96\].*adds up in 16 bits in forward, at .*tl.sum\(row \* row\)",
    ),
    "a loop in 16 bits": (
        (
            "    tl.store(y + at,",
            "    total = tl.zeros((BLOCK,), y.dtype.element_ty)\n    for _ in range(width):\n"
            "        total = (total + unit / width).to(y.dtype.element_ty)\n"
            "    unit = total\n    tl.store(y + at,",
        ),
        r"adds up in 16 bits in forward, at .*total \+ unit",
    ),
    "a grid axis past 65,535": (
        ("Launch(forward, x.size // weight.size", "Launch(forward, (1, x.size // weight.size)"),
        r"x=float32\[70001, 96\].*axis 1 takes 1 to 65,535",
    ),
    "32-bit offsets": (
        ("tl.program_id(0).to(tl.int64) * width", "tl.program_id(0) * width"),
        r"overflows 32 bits in forward, at .*program_id\(0\) \* width",
    ),
    "offsets that are widened too late": (
        ("tl.program_id(0).to(tl.int64) * width", "(tl.program_id(0) * width).to(tl.int64)"),
        "overflows 32 bits",
    ),
    "rows that are not independent": (
        ("* weight, x.dtype)", "* weight + 0.5 * x[:1], x.dtype)"),
        "Leave out `batched`",
    ),
    "code that only the interpreter takes": (
        ("    tl.store(y + at,", "    [].append(1)\n    tl.store(y + at,"),
        "does not compile for sm_80",
    ),
}


def edited(file, edit, folder):
    text = file.read_text("utf-8")
    assert text.count(edit[0]) == 1
    (copy := folder / "planted.py").write_text(text.replace(*edit))
    return runpy.run_path(str(copy))


def slow_but(quick, names):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.promises) for x in names]


@pytest.mark.parametrize("fault", slow_but(["a missing load mask"], IN_A_RUN))
def test_a_fault_that_a_run_shows(fault, checked, tmp_path):
    edit, message = IN_A_RUN[fault]
    spec = edited(TUTORIAL, edit, tmp_path)["norm"]
    report = checked(spec, checks=["kernels"], examples=2, shrinks=False)
    for backend in INSTALLED:
        failure = next(each for each in report.failures if each.backend == backend)
        assert re.search(message, failure.message, re.DOTALL), failure.message
        assert re.search(r"rms_norm.*x=float32\[", failure.message, re.DOTALL)


@pytest.mark.parametrize("fault", slow_but(["32-bit offsets"], IN_THE_CODE))
def test_a_fault_that_only_the_code_shows(fault, tmp_path):
    edit, message = IN_THE_CODE[fault]
    [form] = kernel_forms(trace(edited(TUTORIAL, edit, tmp_path)["norm"]))
    [found] = inspect_kernel(form).faults
    assert re.search(f"the rms_norm kernel.*{message}", found, re.DOTALL), found


@pytest.mark.promises
def test_check_reports_a_fault_in_the_code(checked, tmp_path):
    spec = edited(TUTORIAL, IN_THE_CODE["32-bit offsets"][0], tmp_path)["norm"]
    [failure] = checked(spec, INSTALLED[:1], checks=["kernels"], examples=1).failures
    assert (failure.field, "overflows 32 bits" in failure.message) == ("rms_norm", True)


@pytest.mark.promises
def test_a_fault_past_the_first_block_of_a_width_that_the_spec_does_not_have(checked, tmp_path):
    edit = "for start in range(0, width, BLOCK)", "for start in range(0, min(width, 32), BLOCK)"
    spec = edited(OWN, edit, tmp_path)["spec_of"]("several of each")
    [failure] = checked(spec, INSTALLED[:1], checks=["kernels"], examples=1).failures
    assert re.search(r"never writes \[0, 32\].*summary kernel alone", failure.message, re.DOTALL)


@pytest.mark.promises
def test_a_fault_in_one_configuration(tmp_path):
    edit = "range(0, K, TILE)", "range(0, K, 16)"
    [form] = kernel_forms(trace(edited(OWN, edit, tmp_path)["spec_of"]("autotuned")))
    [found] = inspect_kernel(form).faults
    assert "with configuration 1 of tiled" in found


@pytest.mark.promises
@pytest.mark.parametrize("name", ["tutorial", "elementwise", "several of each", "autotuned"])
def test_a_sound_kernel_passes(name, checked):
    spec = spec_of(name) if name in USES else runpy.run_path(str(TUTORIAL))["norm"]
    report = checked(spec, checks=["kernels"], examples=2)
    assert report.ok, report
    assert min(result.judged for result in report.results) >= 5
