"""Tries a kernel on its probes, so that one that is broken here never meets a user's arrays."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from isolayer.backends.runtime.setup import rounded
from isolayer.kernels.machinery.kernel import Kernel, Layout
from isolayer.kernels.machinery.threads import Threads

_Arrays: TypeAlias = Sequence[NDArray[Any]]


class Runs(NamedTuple):
    """A framework's two ways to run NumPy arrays and sizes on a GPU."""

    # Its third argument is `backward`. It gives every output, notes included.
    by_kernel: Callable[[_Arrays, tuple[int, ...], bool], _Arrays]
    # Its third argument is the upstream gradients. It gives the results, and then the gradients of
    # the float arrays, if there is any upstream.
    by_plain_form: Callable[[_Arrays, tuple[int, ...], _Arrays], _Arrays]
    card: Any = None  # which one they use, where a framework can have several kinds
    # A CUDA graph that is being captured forbids the copies to the host that a comparison makes.
    is_capturing: Callable[[], bool] = lambda: False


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


def compare_on_gpu(kernel: Kernel, attributes: Mapping[str, Any], dtype: str, runs: Runs) -> None:
    def compare() -> None:
        wide = "float64" if dtype == "float64" else "float32"
        within = kernel.tolerance and kernel.tolerance + 2 * float(ml_dtypes.finfo(dtype).eps)
        for probe, sizes in kernel.probes(**attributes):
            arrays = _in_dtype(probe, dtype)
            found, upstream = _both_passes(kernel, runs.by_kernel, arrays, sizes)
            plain = runs.by_plain_form(_in_dtype(arrays, wide), sizes, _in_dtype(upstream, wide))
            for got, expected in zip(found, plain, strict=True):
                slack = within and within * np.abs(expected).max()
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
    kernel: Kernel, run: Callable[..., _Arrays], arrays: _Arrays, sizes: tuple[int, ...]
) -> tuple[_Arrays, _Arrays]:
    """The results followed by the gradients, and the upstream gradients that led to those."""
    outputs = run(arrays, sizes, False)
    if kernel.gradient != "kernel":
        return outputs[:1], []
    count, rng = len(outputs) - kernel.notes, np.random.default_rng(0)
    upstream = [rng.integers(-2, 3, y.shape).astype(y.dtype) for y in outputs[:count]]
    return [*outputs[:count], *run([*arrays, *outputs[count:], *upstream], sizes, True)], upstream
