"""The `sparsity` check meets empty segments, idle nodes and dropped edges, and catches leaks."""

import pytest
from faults import Fault

from isolayer.layers import GraphAttention, GraphConv

LOOPLESS_CONV = GraphConv(3, 2, self_loops=False, bias=None)
LOOPLESS_ATTENTION = GraphAttention(3, 2, 2, self_loops=False, bias=None)
# What is 0, but has a gradient far below the tolerance of the other checks.
LEAKS = {
    "torch": "1e-12 * ({0} - {0}.detach()).sum()",
    "jax": "1e-12 * ({0} - jax.lax.stop_gradient({0})).sum()",
    "tensorflow": "1e-12 * tf.reduce_sum({0} - tf.stop_gradient({0}))",
}
# The spec, what is added to its sum over the edges, and the field at which that shows.
FAULTS = {
    "an empty segment is not quite 0": (LOOPLESS_ATTENTION, "1e-12 * h", None),
    "a node that sends nothing gets a gradient": (LOOPLESS_ATTENTION, "h", "x"),
    "a dropped edge's weight gets a gradient": (GraphConv(3, 2), "weights", "edge_weights"),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", LEAKS)
@pytest.mark.parametrize("name", FAULTS)
def test_the_sparsity_check_catches_it(checked, backend, name):
    spec, term, field = FAULTS[name]
    summed, added = "None], n_nodes, layer=self)", LEAKS[backend].format(term) if field else term
    fault = Fault(spec, {summed: f"{summed} + {added}"}, "sparsity", field)
    options = {"checks": ["sparsity"], "examples": 24, "shrinks": False}
    report = checked(spec, [backend], maker=fault.maker, **options)
    assert ("sparsity", field) in {(f.check, f.field) for f in report.failures}, str(report)
    assert not any("Error" in failure.message for failure in report.failures), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [LOOPLESS_CONV, LOOPLESS_ATTENTION], ids=["conv", "attention"])
@pytest.mark.parametrize("kernels", ["off", "require"])
def test_without_a_fault_those_zeros_are_exact(checked, spec, kernels):
    report = checked(spec, checks=["sparsity"], examples=24, kernels=kernels)
    assert report.ok, str(report)
    assert all(result.judged for result in report.results)
