"""An exact tie after a function that rounds: a wrong rule fails, and a library's rounding not."""

import functools

import pytest
from faults import with_edits

from isolayer.conformance import Case
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

SPEC = as_layer(lambda x: ops.keep_top_k(ops.tanh(x), 1), "3")
OPTIONS = {"checks": ["values"], "examples": 0, "cases": [Case({"a": [0.3, 0.3, 0.1]})]}
TANH = {"torch": "torch.tanh(a)", "jax": "jnp.tanh(a)", "tensorflow": "tf.tanh(a)"}
SWAPPED = {"torch": "{}[[1, 0, 2]]", "jax": "{}[jnp.array([1, 0, 2])]"}
SWAPPED["tensorflow"] = "tf.gather({}, [1, 0, 2])"
COUNT = {"torch": "torch.arange(3.0)", "jax": "jnp.arange(3.0)", "tensorflow": "tf.range(3.0)"}


@pytest.mark.parametrize("backend", TANH)
def test_the_wrong_rule_fails(checked, backend):
    call = f"keep_top_k_by_value({TANH[backend]}, 1, layer=self)"
    maker = functools.partial(with_edits, {call: SWAPPED[backend].format(call)})
    [failure] = checked(SPEC, [backend], maker=maker, **OPTIONS).failures
    assert failure.op.startswith("keep_top_k")


@pytest.mark.parametrize("backend", TANH)
def test_a_tie_that_rounding_broke_is_undecided(checked, backend):
    edits = {TANH[backend]: TANH[backend].replace("(a)", f"(a + 1e-7 * {COUNT[backend]})")}
    report = checked(SPEC, [backend], maker=functools.partial(with_edits, edits), **OPTIONS)
    assert (report.failures, report.results[0].undecided) == ([], 1)


def test_so_does_the_wrong_rule_in_a_kernel_alone(checked):
    call = "keep_top_k_by_value(torch.tanh(a), 1, layer=self)"
    edits = {call: f"{call}[[0, 1, 2] if self._manifest.kernels == 'off' else [1, 0, 2]]"}
    options = OPTIONS | {"checks": ["values", "kernels"], "shrinks": False}
    report = checked(SPEC, ["torch"], maker=functools.partial(with_edits, edits), **options)
    assert "kernels" in {failure.check for failure in report.failures}
