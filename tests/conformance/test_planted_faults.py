"""Each fault is planted in generated source, and must fail the right check at the right field."""

from typing import NamedTuple

import pytest

from isolayer.backends.loading import load_class
from isolayer.backends.printing.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.conformance.running import check_all
from isolayer.layers import MaskedDense, Sequential, TopK
from isolayer.spec import init
from isolayer.spec.tracer import trace


class Fault(NamedTuple):
    backend: str
    edits: dict[str, str]
    check: str
    field: str | None


MASK, WEIGHT = "layers.0.mask", "layers.0.weight"
BOOL_MASK = 'setup.buffer("mask", (4, 6), init.bernoulli(0.5), dtype=bool)'
FAULTS = {
    "torch: the mask is trained": Fault(
        "torch",
        {
            f"nn.Buffer({BOOL_MASK})": f"nn.Parameter({BOOL_MASK}.float())",
            "torch.where(self.mask, self.weight, 0)": "self.mask * self.weight",
        },
        "roles",
        MASK,
    ),
    "jax: the mask is trained": Fault(
        "jax",
        {
            BOOL_MASK: f'[{BOOL_MASK}, setup.trainable("mask", (4, 6), init.bernoulli(0.5))][1]',
            "jnp.where(self.mask, self.weight, 0)": "self.mask * self.weight",
        },
        "roles",
        MASK,
    ),
    "tensorflow: the mask is trained": Fault(
        "tensorflow",
        {
            BOOL_MASK: f"tf.cast({BOOL_MASK}, tf.float32)",
            "trainable=False": "trainable=True",
            "tf.where(self.mask, self.weight, 0)": "self.mask * self.weight",
        },
        "roles",
        MASK,
    ),
    "torch: the mask is left behind": Fault(
        "torch", {f"nn.Buffer({BOOL_MASK})": BOOL_MASK}, "placement", MASK
    ),
    "jax: the mask is left behind": Fault(
        "jax",
        {
            # Kept outside the pytree, as a closure or a static field would keep it.
            f"self.mask = {BOOL_MASK}": (
                f"type(self).mask = {BOOL_MASK}; del self._manifest.slots['mask']"
            ),
        },
        "placement",
        MASK,
    ),
    "tensorflow: the mask is left behind": Fault(
        "tensorflow",
        {"        self.bias =": "        del self._manifest.slots['mask']\n        self.bias ="},
        "placement",
        MASK,
    ),
    "torch: gradient leaks through the mask": Fault(
        "torch",
        {
            "torch.where(self.mask, self.weight, 0)": (
                "self.weight - (self.weight * ~self.mask).detach()"
            )
        },
        "sparsity",
        WEIGHT,
    ),
    "jax: gradient leaks through the mask": Fault(
        "jax",
        {
            "jnp.where(self.mask, self.weight, 0)": (
                "self.weight - jax.lax.stop_gradient(self.weight * ~self.mask)"
            )
        },
        "sparsity",
        WEIGHT,
    ),
    "tensorflow: gradient leaks through the mask": Fault(
        "tensorflow",
        {
            "tf.where(self.mask, self.weight, 0)": (
                "self.weight - tf.stop_gradient(tf.where(self.mask, 0.0, self.weight))"
            )
        },
        "sparsity",
        WEIGHT,
    ),
    "torch: a leak far below the tolerance": Fault(
        "torch",
        {"self.weight, 0)": "self.weight, 1e-12 * (self.weight - self.weight.detach()))"},
        "sparsity",
        WEIGHT,
    ),
    "torch: the mask is applied only once": Fault(
        "torch", {"torch.where(self.mask, self.weight, 0)": "self.weight"}, "values", None
    ),
    "torch: a gradient is 1% off": Fault(
        "torch",
        {"weight, self.bias": "weight, self.bias + 0.01 * (self.bias - self.bias.detach())"},
        "gradients",
        "layers.0.bias",
    ),
    "torch: a trainable is frozen": Fault(
        "torch", {"weight, self.bias": "weight, self.bias.detach()"}, "roles", "layers.0.bias"
    ),
    "torch: ties go the other way": Fault(
        "torch",
        {
            "keep_top_k_by_value(x, 2, layer=self)": (
                "keep_top_k_by_value(x.flip(-1), 2, layer=self).flip(-1)"
            )
        },
        "gradients",
        "x",
    ),
    "torch: a constant is made on the CPU": Fault(
        "torch", {"weight, self.bias": "weight, self.bias + torch.zeros(6)"}, "placement", None
    ),
    "torch: it raises": Fault(
        "torch", {"weight, self.bias": "weight, self.bias[:2]"}, "values", None
    ),
}


class Planted(Sequential):
    fault: Fault


def with_fault(spec, backend):
    source = print_file({"Model": trace(spec)}, find_backend(backend).dialect).source
    for old, new in spec.fault.edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return load_class(source, "Model")


@pytest.fixture(scope="module")
def reports():
    found = {}
    for backend in ("torch", "jax", "tensorflow"):
        faults = {name: fault for name, fault in FAULTS.items() if fault.backend == backend}
        faults[f"{backend}: none"] = Fault(backend, {}, "", None)
        specs = {
            name: Planted([MaskedDense(4, 6, init.bernoulli(0.5)), TopK(k=2, axis=-1)], fault)
            for name, fault in faults.items()
        }
        found.update(
            zip(specs, check_all(specs, [backend], 0, 25, "auto", maker=with_fault), strict=True)
        )
    return found


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught(reports, name):
    report, fault = reports[name], FAULTS[name]
    found = {(failure.check, failure.backend, failure.field) for failure in report.failures}
    assert not report.ok
    assert (fault.check, fault.backend, fault.field) in found, str(report)
    assert "FAILED" in str(report)
    assert (fault.field or fault.check) in str(report)


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
def test_a_leak_names_the_mask_too_and_no_fault_means_no_failure(reports, backend):
    leaks = reports[f"{backend}: gradient leaks through the mask"].failures
    assert any(MASK in failure.message for failure in leaks)
    assert {failure.check for failure in leaks} == {"gradients", "sparsity"}
    assert reports[f"{backend}: none"].ok, str(reports[f"{backend}: none"])
