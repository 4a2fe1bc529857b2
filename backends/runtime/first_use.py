"""A kernel's trial on its first use, so that one that is broken here never meets a user's data."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from isolayer.backends.runtime.setup import rounded
from isolayer.kernels.machinery.kernel import Kernel, Layout
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_Arrays: TypeAlias = Sequence[Array]
# As `Dispatcher.probe_kernel` and `Dispatcher.probe_plain_form`, on one card.
_ByKernel: TypeAlias = Callable[[_Arrays, tuple[int, ...], bool], _Arrays]
_ByPlainForm: TypeAlias = Callable[[_Arrays, tuple[int, ...], _Arrays], _Arrays]


def load_for_cpu(kernel: Kernel, attributes: Mapping[str, Any], dtype: str) -> None:
    """Compiles both passes now: in a framework's callback, nothing could take over from them."""

    def run(arrays: _Arrays, sizes: tuple[int, ...], backward: bool) -> _Arrays:
        options = {**attributes, "backward": True} if backward else attributes
        layouts = kernel.outputs(*map(Layout.of, arrays), *sizes, **options)
        outputs = [np.empty(*layout) for layout in layouts]
        kernel.part("cpu").run(*arrays, *outputs, *sizes, **options, threads=Threads(1))
        return outputs

    arrays, sizes = kernel.probes(**attributes)[0]
    _both_passes(kernel, run, _in_dtype(arrays, dtype), sizes)


def compare_on_gpu(
    kernel: Kernel,
    attributes: Mapping[str, Any],
    dtype: str,
    by_kernel: _ByKernel,
    by_plain_form: _ByPlainForm,
) -> None:
    def compare() -> None:
        wide = "float64" if dtype == "float64" else "float32"
        within = kernel.tolerance + 2 * float(ml_dtypes.finfo(dtype).eps)
        for probe, sizes in kernel.probes(**attributes):
            arrays = _in_dtype(probe, dtype)
            found, cotangents = _both_passes(kernel, by_kernel, arrays, sizes)
            plain = by_plain_form(_in_dtype(arrays, wide), sizes, _in_dtype(cotangents, wide))
            for got, expected in zip(found, plain, strict=True):
                slack = within * np.abs(expected).max() if kernel.tolerance else 0
                if not np.allclose(np.asarray(got, float), expected, 0, slack, equal_nan=True):
                    shapes = " and ".join(str(x.shape) for x in arrays)
                    raise ArithmeticError(
                        f"its result differs from the plain form's, for {dtype} arrays of {shapes}"
                    )

    # A new thread is outside whatever traces, transforms or autocasts the caller's code.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compare).result()


def _in_dtype(arrays: _Arrays, dtype: str) -> _Arrays:
    return [x if x.dtype == bool else rounded(x, dtype) for x in arrays]


def _both_passes(
    kernel: Kernel, run: _ByKernel, arrays: _Arrays, sizes: tuple[int, ...]
) -> tuple[_Arrays, _Arrays]:
    """The results followed by the gradients, and the cotangents that led to those."""
    outputs = run(arrays, sizes, False)
    if kernel.gradient != "kernel":
        return outputs[:1], []
    count, rng = len(outputs) - kernel.residuals, np.random.default_rng(0)
    cotangents = [rng.integers(-2, 3, y.shape).astype(y.dtype) for y in outputs[:count]]
    return [
        *outputs[:count],
        *run([*arrays, *outputs[count:], *cotangents], sizes, True),
    ], cotangents
