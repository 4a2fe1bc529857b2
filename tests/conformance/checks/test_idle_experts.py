"""The `sparsity` check must see a gradient reach an expert that got no token."""

import pytest
from faults import Fault
from frameworks import each_framework

from isolayer.layers import MixtureOfExperts

SPEC = MixtureOfExperts(3, 2, 4, 1)
TOTALS = {"torch": "{}.sum(0)", "jax": "{}.sum(0)", "tensorflow": "tf.reduce_sum({}, 0)"}
DETACHED = {
    "torch": "{}.detach()",
    "jax": "jax.lax.stop_gradient({})",
    "tensorflow": "tf.stop_gradient({})",
}


def leak(backend):
    """It changes no value, and gives every expert a billionth of the others' gradients."""
    total = TOTALS[backend].format("self.weight")
    leaking = f"self.weight + 1e-9 * ({total} - {DETACHED[backend].format(total)})"
    return Fault(SPEC, {"(x, self.weight, ids": f"(x, {leaking}, ids"}, "sparsity", "up.weight")


@pytest.mark.slow
@each_framework
def test_it_catches_a_leak_that_is_within_the_tolerance_of_the_gradients(checked, backend):
    options = {"checks": ["gradients", "sparsity"], "examples": 24, "shrinks": False}
    report = checked(SPEC, [backend], maker=leak(backend).maker, **options)
    assert {failure.check for failure in report.failures} == {"sparsity"}, str(report)
    assert {failure.field for failure in report.failures} <= {"up.weight", "down.weight"}
    # Some token got an expert, or the leak would have had nothing to spread.
    assert report.failures[0].case.arguments["x"].size
