import itertools
import subprocess
import sys

import pytest
import specimens
from faults import SPARSE, with_edits
from frameworks import INSTALLED

from isolayer.conformance import Case
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.oracle.expectations import expect
from isolayer.conformance.oracle.noise import STRONG_NOISE
from isolayer.layers import BatchNorm, Dense, MaskedDense, Sequential, TopK
from isolayer.spec import Layer, SpecError, init, ops, shaped

SPECS = {
    "methods": specimens.Classifier(4),
    "constants": specimens.Offset(),
    "shared state": specimens.shared_centre(),
    "padded softmax": as_layer(
        lambda x, pad: ops.softmax(x * 3 + ops.where(pad, -1e9, 0)), "... 3", "bool[... 3]"
    ),
    "large k": Sequential([TopK(k=100)]),
}


@pytest.mark.parametrize("name", SPECS)
def test_every_feature_of_a_spec_agrees(checked, name):
    report = checked(SPECS[name], examples=2, checks=["values", "gradients", "roles", "sparsity"])
    assert report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_and_passes_every_check(checked, name):
    report = checked(SPECS[name], seed=1)
    assert report.ok, str(report)


@pytest.mark.promises
def test_every_check_judges_a_sparse_network(checked):
    report = checked(SPARSE, examples=2)
    statuses = {(result.backend, result.check): result.status for result in report.results}
    assert statuses == dict.fromkeys(itertools.product(INSTALLED, CHECKS), "passed"), str(report)


class TwoFaced(Layer):
    """The reference has real sizes, and the tracer symbolic ones, so this disagrees with itself."""

    @shaped("n")
    def forward(self, x):
        return x + isinstance(x.shape[0], int)


@pytest.mark.slow
def test_a_failure_has_a_script_that_reproduces_it(checked, tmp_path):
    [failure] = checked(TwoFaced(), ["torch"], checks=["values"], examples=3).failures
    assert str(failure.case) == "forward(x=float32[1])"
    done = subprocess.run(
        [sys.executable, "-c", failure.script], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 1
    assert " ".join(failure.message.split()) in " ".join(done.stdout.split()), done.stderr


def test_a_seed_repeats_a_run_down_to_each_error(checked):
    def errors(seed):
        report = checked(TwoFaced(), ["torch"], checks=["values"], examples=4, seed=seed)
        return report.results, [(f.message, f.op) for f in report.failures]

    assert errors(5) == errors(5) != errors(6)


def test_a_check_that_judged_too_few_is_not_a_pass_until_a_domain_helps(checked):
    spec, options = as_layer(ops.log, "batch 9"), {"checks": ["gradients"]}
    report = checked(spec, ["torch"], **options)
    assert (report.ok, report.failures, report.results[0].status) == (False, [], "too few")
    assert checked(spec, ["torch"], domains={"a": (0.5, 2)}, **options).ok


def test_a_given_case_finds_what_no_drawn_one_does(checked):
    @ops.primitive(torch="torch.where(x == 77, 0, x)")
    def same(x):
        return x

    spec, options = as_layer(same, "n"), {"checks": ["values"], "examples": 3}
    assert checked(spec, ["torch"], **options).ok
    [failure] = checked(spec, ["torch"], cases=[Case({"a": [1, 2, 77, 3]})], **options).failures
    assert failure.case.arguments["a"].tolist() == [77]


def test_finite_differences_find_a_gradient_that_the_reference_has_wrong_too(checked):
    @ops.primitive(torch="x * x.detach()", gradient=lambda g, y, x: g * x)
    def squared(x):
        return x * x

    [failure] = checked(
        as_layer(squared, "n"), ["torch"], checks=["gradients"], examples=1
    ).failures
    assert "finite differences" in failure.message


@pytest.mark.parametrize(
    ("activation", "sign"), [(ops.round, "cut by ops.round"), (lambda x: x * 0 + 1, "exactly 0")]
)
def test_a_trainable_that_no_gradient_reaches_is_named(checked, activation, sign):
    spec = Sequential([Dense(2, 2, activation, bias=None), Dense(2, 1)])
    [failure] = checked(spec, ["torch"], checks=["gradients"]).failures
    assert failure.field == "layers.0.weight"
    assert sign in failure.message


def test_the_script_of_a_trainable_that_a_domain_starves_keeps_that_domain(checked, monkeypatch):
    spec, domains = Dense(1, 1), {"x": (0, 0)}
    [failure] = checked(spec, ["torch"], checks=["gradients"], domains=domains).failures
    monkeypatch.setattr("isolayer.conformance.check", checked)
    with pytest.raises(SystemExit, match="1"):
        exec(failure.script, {})


def test_a_bias_before_a_fused_norm_raises_no_alarm(checked):
    spec = Sequential([Dense(4, 3), BatchNorm(3)])
    assert checked(spec, ["torch"], checks=["gradients"]).ok


def test_cases_whose_numbers_are_undecided_are_not_counted_as_judged(checked):
    spec, case = as_layer(lambda x: ops.floor(ops.exp(x)), "1"), Case({"a": [0.693]})
    [result] = checked(spec, ["torch"], checks=["dtype"], examples=0, cases=[case]).results
    assert (result.undecided, result.judged) == (1, 2)  # bfloat16 cannot tell it from 2


def test_two_backends_that_each_pass_can_be_too_far_apart(checked):
    case = Case({"a": [1.0]})
    [target] = expect(
        traced := TracedSpec(as_layer(ops.exp, "n")), traced.checked(case), level=STRONG_NOISE
    ).outputs
    near = target.tolerance.item()

    def maker(program, backend):
        edits = {"exp(a)": f"exp(a) + {near * (0.8 if backend == 'jax' else -0.6)}"}
        return with_edits(edits, program, backend)

    options = {"checks": ["values"], "examples": 0, "cases": [case], "maker": maker}
    [failure] = checked(traced.spec, ["torch", "jax"], shrinks=False, **options).failures
    assert (failure.backend, failure.message[:19]) == ("jax", "compared with torch")
    assert 'check(spec, ["jax", "torch"]' in failure.script


def test_a_crash_fails_its_case_and_the_other_results_stand(checked):
    def maker(program, backend):
        crash = "        if x.shape[0] == 4:\n            __import__('os').abort()\n        return"
        return with_edits({"        return": crash} if backend == "jax" else {}, program, backend)

    report = checked(
        Dense(2, 2), ["torch", "jax"], maker=maker, examples=3, checks=["values", "gradients"]
    )
    [failure] = report.failures
    assert (failure.backend, failure.case.arguments["x"].shape) == ("jax", (4, 2))
    assert "was killed: Aborted" in failure.message
    assert [result.status for result in report.results] == ["passed", "passed", "failed", "passed"]


def test_a_missing_compiler_is_not_run_but_no_failure(checked, monkeypatch):
    for package in ("numba", "triton"):
        monkeypatch.setitem(sys.modules, package, None)
    report = checked(TopK(k=1), ["torch"], checks=["kernels"], examples=1)
    assert (report.ok, report.results[0].status) == (True, "not run")
    assert "isolayer[triton]" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": ["mxnet"]}, "not a backend"),
        ({"backends": ["numpy"]}, "is the reference"),
        ({"examples": 0}, "examples=0"),
        ({"timeout": 0}, "seconds above 0"),
        ({"kernels": "x"}, "kernels='x'"),
        ({"checks": ["value"]}, "Choose among: values"),
        ({"domains": {"y": (0, 1)}}, "Use one of: x"),
        ({"domains": {"x": (1, 0)}}, "the least and the greatest"),
        ({"vary": {"n": [1]}}, "The static fields are: n_in"),
        ({"cases": [Case([1])]}, "arguments by name"),
        ({"cases": [Case({"x": [1, 2]})]}, "should have shape"),
        ({"cases": [Case({"x": [1]}, fields={"w": 1})]}, "is no field"),
    ],
)
def test_bad_options(checked, options, message):
    with pytest.raises(SpecError, match=message):
        checked(Dense(1, 1), **options)


@pytest.mark.slow
def test_checks_that_were_done_before_the_third_crash_stand(checked):
    def maker(program, backend):
        crash = "        if x.dtype != 'f4':\n            __import__('os').abort()\n        return"
        return with_edits({"        return": crash}, program, backend)

    options = {"maker": maker, "examples": 2, "checks": ["values", "dtype", "state"]}
    report = checked(Dense(2, 2), ["jax"], **options)
    assert [result.status for result in report.results] == ["passed", "failed", "not run"]


@pytest.mark.slow
def test_a_hang_fails_its_case_and_says_where(checked):
    def maker(program, backend):
        loop = "        while x.shape[0] == 4:\n            pass\n        return"
        return with_edits({"        return": loop}, program, backend)

    options = {"maker": maker, "examples": 3, "checks": ["values"], "timeout": 10}
    report = checked(Dense(2, 2), ["jax"], **options)
    [failure] = report.failures
    assert "stopped after 0:00:10" in failure.message and "in forward" in failure.message
    assert "timeout=10.0" in failure.script
    assert report.results[0].judged == 3


@pytest.mark.slow
def test_top_k_after_a_large_batch_norm_is_neither_a_false_alarm_nor_fails_to_compile(checked):
    spec = Sequential([MaskedDense(4, 6, init.bernoulli(0.5), "relu"), BatchNorm(6), TopK(2)])
    report = checked(spec, ["torch"], checks=["values", "gradients", "compiled"], shrinks=False)
    assert report.ok, str(report)
