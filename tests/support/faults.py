"""Faults to plant in generated source, each with the check that should catch it, and where."""

import functools
from typing import Any, NamedTuple

from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.recipes import load_class
from isolayer.layers import (
    BatchNorm,
    Dense,
    Dropout,
    LayerNorm,
    MaskedDense,
    Sequential,
    SparseLinear,
    TopK,
)
from isolayer.spec import Buffer, Layer, buffer, init, shaped


class Fault(NamedTuple):
    spec: Layer
    edits: dict[str, str]
    check: str
    field: str | None
    op: str | None = None  # how the first diverging op begins

    @property
    def maker(self) -> Any:
        return functools.partial(with_edits, self.edits)


def with_edits(edits, program, backend):
    source = print_file({"Model": program}, find_backend(backend).dialect).source
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return load_class("import jax.numpy as jnp\n" * (backend == "jax") + source, "Model")


class Precise(Layer):
    step: Buffer = buffer("3", default=init.constant(257.0), dtype="float32")

    @shaped("... 3")
    def forward(self, x):
        return x * self.step


def kernel(name, part, old, new):
    install = f"import faulty_kernels\nfaulty_kernels.install{(name, part, old, new)!r}\n"
    return {"__all__ =": f"{install}__all__ =", "isolayer.kernels.keep_top_k:": f"{name}:"}


SPARSE = Sequential([MaskedDense(4, 6, init.bernoulli(0.5)), TopK(k=2, axis=-1)])
MASKED, DENSE, TOP = MaskedDense(4, 6, init.bernoulli(0.5)), Dense(4, 3, "gelu"), TopK(k=2, axis=-1)
NORMED = Sequential([LayerNorm(6), Dense(6, 3, "tanh")])
BOOL_MASK = 'setup.buffer("mask", (4, 6), init.bernoulli(0.5), dtype=bool)'
FORGET_MASK = {
    "        self.bias =": "        del self._manifest.slots['mask']\n        self.bias ="
}
LISTED = SparseLinear(6, 4, 5)
NOUGHT = "jnp.nan_to_num(x - jax.lax.stop_gradient(x))"  # with slope 1
ONCE = "vars(self).setdefault('first', {})"
LEAK = "weight - {}(weight * {})"

# By "backend: fault".
FAULTS = {
    "torch: a wrong eps": Fault(NORMED, {"1e-05)": "1e-06)"}, "values", None, "layer_norm"),
    "jax: tanh for exact gelu": Fault(DENSE, {"=False": "=True"}, "values", None, "gelu"),
    "tensorflow: unbiased for biased variance": Fault(
        NORMED, {"(variance + ": "(variance * 6 / 5 + "}, "values", None, "layer_norm"
    ),
    "jax: a variance in one pass": Fault(
        LayerNorm(6),
        {"jnp.square(centred).mean(": "-(x - centred)[..., :1] ** 2 + (x * x).mean("},
        "values",
        None,
    ),
    "torch: ties go the other way": Fault(
        TOP,
        {"(x, 2, layer=self)": "(x.flip(-1), 2, layer=self).flip(-1)"},
        "values",
        None,
        "keep_top_k",
    ),
    "jax: ties go the other way, after a function that rounds": Fault(
        Sequential([Dense(4, 6, "tanh"), TOP]),
        {"(x, 2, layer=self)": "(x[..., ::-1], 2, layer=self)[..., ::-1]"},
        "values",
        None,
        "keep_top_k",
    ),
    "torch: the mask is applied only once": Fault(
        MASKED, {"torch.where(mask, weight, 0)": "weight"}, "values", None, "where"
    ),
    "torch: strides are ignored": Fault(
        DENSE, {"iso.linear(x,": "iso.linear(x.view(-1).view(x.shape),"}, "values", None
    ),
    "tensorflow: it raises on an empty batch": Fault(
        DENSE, {"iso.matmul(x,": "iso.matmul(x * (x.shape[0] // x.shape[0]),"}, "values", None
    ),
    "torch: a gradient is 1% off": Fault(
        DENSE,
        {"weight, self.bias": "weight, self.bias + 0.01 * (self.bias - self.bias.detach())"},
        "gradients",
        "bias",
        "linear",
    ),
    "jax: relu has slope 1/2 at 0": Fault(
        Dense(4, 3, "relu"), {"jax.nn.relu(": "jnp.maximum(0, "}, "gradients", "bias", "relu"
    ),
    "tensorflow: the mean is detached": Fault(
        NORMED,
        {"wide - tf.reduce_mean(wide,": "wide - tf.reduce_mean(tf.stop_gradient(wide),"},
        "gradients",
        "x",
        "layer_norm",
    ),
    "torch: a trainable is frozen": Fault(
        DENSE, {"weight, self.bias": "weight, self.bias.detach()"}, "roles", "bias"
    ),
    "torch: the mask is trained": Fault(
        MASKED,
        {
            f"nn.Buffer({BOOL_MASK})": f"nn.Parameter({BOOL_MASK}.float())",
            "torch.where(mask, weight, 0)": "mask * weight",
        },
        "roles",
        "mask",
    ),
    "jax: the mask is trained": Fault(
        MASKED,
        {
            BOOL_MASK: f'[{BOOL_MASK}, setup.trainable("mask", (4, 6), init.bernoulli(0.5))][1]',
            "jnp.where(mask, weight, 0)": "mask * weight",
        },
        "roles",
        "mask",
    ),
    "tensorflow: the mask is trained": Fault(
        MASKED,
        {
            BOOL_MASK: f"tf.cast({BOOL_MASK}, tf.float32)",
            "iso.buffer(": "tf.Variable(",
            "tf.where(mask, weight, 0)": "mask * weight",
        },
        "roles",
        "mask",
    ),
    "torch: a biased running variance": Fault(
        BatchNorm(3),
        {
            "iso.assign(self.var, var)": (
                "self.var.lerp_(x.detach().reshape(-1, 3).var(0, correction=0), 0.1)"
            )
        },
        "roles",
        "var",
    ),
    "tensorflow: a buffer is never assigned": Fault(
        BatchNorm(3), {"iso.assign(self.mean, ": "tf.identity("}, "roles", "mean"
    ),
    "torch: the mask is left behind": Fault(
        MASKED, {f"nn.Buffer({BOOL_MASK})": BOOL_MASK}, "placement", "mask"
    ),
    # Kept outside the pytree, as a closure or a static field would keep it.
    "jax: the mask is left behind": Fault(
        MASKED,
        {"self.mask = ": "type(self).mask = ", **FORGET_MASK},
        "placement",
        "mask",
    ),
    "tensorflow: the mask is left behind": Fault(
        MASKED,
        FORGET_MASK,
        "placement",
        "mask",
    ),
    "torch: a constant is made on the CPU": Fault(
        DENSE,
        {"weight, self.bias": "weight, self.bias + torch.zeros(3, dtype=x.dtype)"},
        "placement",
        None,
    ),
    "torch: a leak far below the tolerance": Fault(
        MASKED,
        {"weight, 0)": "weight, 1e-12 * (weight - weight.detach()))"},
        "sparsity",
        "weight",
    ),
    "jax: gradient leaks through the mask": Fault(
        MASKED,
        {"jnp.where(mask, weight, 0)": LEAK.format("jax.lax.stop_gradient", "~mask")},
        "sparsity",
        "weight",
        "where",
    ),
    "tensorflow: gradient leaks through the mask": Fault(
        MASKED,
        {"tf.where(mask, weight, 0)": LEAK.format("tf.stop_gradient", "tf.cast(~mask, x.dtype)")},
        "sparsity",
        "weight",
        "where",
    ),
    "torch: the mask is read only in the first call": Fault(
        MASKED, {"self.mask, layer": f"{ONCE.format('self.mask.clone()')}, layer"}, "sparsity", None
    ),
    "tensorflow: the connections are read only in the first call": Fault(
        LISTED,
        {"self.columns, layer": f"{ONCE.format('self.columns.numpy()')}, layer"},
        "sparsity",
        None,
    ),
    "jax: an input with no connection gets a tiny gradient": Fault(
        LISTED,
        {"+ self.bias": f"+ self.bias + 1e-12 * {NOUGHT}[..., 2:]"},
        "sparsity",
        "x",
    ),
    "tensorflow: what top-k drops is not quite 0": Fault(
        TOP, {"(x, 2, layer=self)": "(x, 2, layer=self) + 1e-12 * x"}, "sparsity", None
    ),
    "torch: a float32 buffer follows the cast": Fault(
        Precise(), {', dtype="float32"))': "))"}, "dtype", "step"
    ),
    "jax: a float32 number widens the result": Fault(
        DENSE, {"+ self.bias": "+ self.bias * jnp.ones((), jnp.float32)"}, "dtype", None
    ),
    "tensorflow: a constant passes through float32": Fault(
        DENSE, {"iso.gelu(": "tf.nn.gelu("}, "dtype", None, "gelu"
    ),
    "jax: statistics are taken in 16 bits": Fault(
        LayerNorm(96),
        {
            "iso.wide(x)": "x",
            "wide.mean(axis=-1, keepdims=True)": "wide.sum(-1, keepdims=True) / 96",
        },
        "dtype",
        None,
    ),
    "torch: a buffer is left out of state_dict": Fault(
        MASKED,
        {f"nn.Buffer({BOOL_MASK})": f"nn.Buffer({BOOL_MASK}, persistent=False)"},
        "state",
        "mask",
    ),
    "jax: a buffer is left out of checkpoints": Fault(
        BatchNorm(3),
        {"self.var = setup": "del self._manifest.slots['mean']; self.var = setup"},
        "state",
        None,
    ),
    "tensorflow: a random stream is not saved": Fault(
        Dropout(0.5),
        {"setup.stream()": "setup.stream(); del self._manifest.slots['_stream']"},
        "state",
        "_stream",
    ),
    "torch: the compiled path differs": Fault(
        DENSE,
        {"self.bias))": 'self.bias), approximate=("none", "tanh")[torch.compiler.is_compiling()])'},
        "compiled",
        None,
    ),
    "jax: it branches on a value": Fault(
        DENSE,
        {"(x @": "((x if jnp.isfinite(x).all() else 1 * x) @"},
        "compiled",
        None,
    ),
    "tensorflow: a buffer is read while tracing": Fault(
        MASKED,
        {
            "return masked_product": (
                "with tf.init_scope():\n            mask = self.mask.read_value()\n"
                "        return masked_product"
            ),
            "self.mask, layer": "mask, layer",
        },
        "compiled",
        None,
    ),
    "torch: the Triton kernel skips a row's last partial block": Fault(
        TOP,
        kernel(
            "short_count",
            "gpu",
            "< length\n        _bits",
            "< length // BLOCK * BLOCK\n        _bits",
        ),
        "kernels",
        None,
    ),
    "tensorflow: the Triton kernel keeps every tie": Fault(
        TOP,
        kernel("all_ties", "gpu", "tl.cumsum(tied.to(tl.int32), 1) <= k - _count(above)", "k >= 0"),
        "kernels",
        None,
    ),
    "jax: the CPU kernel keeps one too few in long rows": Fault(
        TOP,
        kernel(
            "too_few",
            "cpu",
            "kept[rows], k, infinity",
            "kept[rows], k - (shape[1] > 4096), infinity",
        ),
        "kernels",
        None,
    ),
}
