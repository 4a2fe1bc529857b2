"""The `sparsity` check passes added masks and the autoencoder, and catches a leak in each."""

import pytest
from faults import Fault
from frameworks import each_framework

from isolayer.layers import Conv, MultiHeadAttention, SparseAutoencoder
from isolayer.spec import init, replace, with_masks

HALF = init.bernoulli(0.5)
SPECS = {
    "convolution": replace(with_masks(Conv(2, 3, (2,))), "weight_mask", HALF),
    "attention": replace(with_masks(MultiHeadAttention(4, 2), "value"), "value.weight_mask", HALF),
    "autoencoder": SparseAutoencoder(2, 32, 2, revival=0),
}
# By backend: its prefix, and a value of 0 that has a weight's gradient, far below any tolerance.
LEAKS = {
    "torch": ("torch", "1e-12 * ({0} - {0}.detach())"),
    "jax": ("jnp", "1e-12 * ({0} - jax.lax.stop_gradient({0}))"),
    "tensorflow": ("tf", "1e-12 * ({0} - tf.stop_gradient({0}))"),
}
OPTIONS = {"checks": ["sparsity"], "examples": 6, "shrinks": False}


def fault_in(name, backend):
    prefix, leak = LEAKS[backend]
    if name == "convolution":
        edits = {"self.weight, 0)": f"self.weight, {leak.format('self.weight')})"}
        return Fault(SPECS[name], edits, "sparsity", "weight")
    if name == "attention":
        edits = {"(mask, weight, 0)": f"(mask, weight, {leak.format('weight')})"}
        return Fault(SPECS[name], edits, "sparsity", "value.weight")
    # Features that were not chosen get a gradient, from the fused product.
    product = "top_k_product_by_value(x, self.weight, layer=self)"
    total = f"{prefix}.{'reduce_sum' if backend == 'tensorflow' else 'sum'}"
    edits = {product: f"{product} + {total}({leak.format('self.weight')})"}
    return Fault(SPECS[name], edits, "sparsity", "decoder.weight")


def catches(checked, name, backend):
    fault = fault_in(name, backend)
    report = checked(fault.spec, [backend], maker=fault.maker, **OPTIONS)
    assert {(x.check, x.field) for x in report.failures} == {(fault.check, fault.field)}, report


@pytest.mark.parametrize(
    "name", [*SPECS][:1] + [pytest.param(name, marks=pytest.mark.slow) for name in [*SPECS][1:]]
)
def test_a_leak_is_caught(checked, name):
    catches(checked, name, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
@pytest.mark.parametrize("name", SPECS)
def test_a_leak_is_caught_on_the_other_frameworks(checked, name, backend):
    catches(checked, name, backend)


@pytest.mark.slow
@each_framework
@pytest.mark.parametrize("name", SPECS)
def test_with_no_fault_every_check_passes(checked, name, backend):
    report = checked(SPECS[name], [backend], examples=6)
    assert report.ok, str(report)
