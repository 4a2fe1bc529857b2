"""A kernel's trial on its first use, so that one that is broken here never meets a user's data."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from isolayer.backends.runtime.setup import rounded
from isolayer.kernels.machinery.bound import BoundKernel, Example, Layout, Sizes, picked
from isolayer.kernels.machinery.examples import drawn
from isolayer.kernels.machinery.host import run_on_host, shapes_in_words
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array

_Arrays: TypeAlias = Sequence[Array]
_Probe: TypeAlias = Sequence[Any] | None  # shapes, and then sizes
# As `Dispatcher.probe_kernel` and `Dispatcher.probe_plain_form`, on one card.
_ByKernel: TypeAlias = Callable[[_Arrays, Sizes, bool], _Arrays]
_ByPlainForm: TypeAlias = Callable[[_Arrays, Sizes, _Arrays], _Arrays]
_SMALL = 67  # just past a usual block


def try_on_cpu(
    kernel: BoundKernel, dtypes: Sequence[str], probe: _Probe, by_plain_form: _ByPlainForm
) -> None:
    """It compiles both passes now: in a framework's callback, nothing could take over from them."""

    def run(arrays: _Arrays, sizes: Sizes, backward: bool) -> _Arrays:
        layouts = kernel.outputs([*map(Layout.of, arrays)], sizes, backward)
        outputs = [np.empty(*layout) for layout in layouts]
        run_on_host(kernel, "cpu", arrays, outputs, sizes, backward, Threads(1), is_guarded=True)
        return outputs

    trial = _Trial(kernel, "cpu", dtypes, probe, by_plain_form, run)
    if kernel.definition.is_verified:
        trial.by_kernel(*next(trial.examples()))
    else:
        trial.compare()


def try_on_gpu(
    kernel: BoundKernel,
    dtypes: Sequence[str],
    probe: _Probe,
    by_plain_form: _ByPlainForm,
    by_kernel: _ByKernel,
) -> None:
    _Trial(kernel, "triton", dtypes, probe, by_plain_form, by_kernel).compare()


class _Trial:
    def __init__(
        self,
        kernel: BoundKernel,
        kind: str,
        dtypes: Sequence[str],
        probe: _Probe,
        by_plain_form: _ByPlainForm,
        run: _ByKernel,
    ) -> None:
        self._kernel, self._dtypes, self._probe = kernel, dtypes, probe
        self._by_plain_form, self._run = by_plain_form, run
        self._has_forward = kernel.definition.has(kind)
        self._has_backward = kernel.definition.has(kind, backward=True)

    def examples(self) -> Iterator[Example]:
        own, count = self._kernel.examples(), len(self._dtypes)
        for arrays, sizes in own:
            yield [*map(rounded, arrays, self._dtypes)], sizes
        if own:
            return
        if self._probe is None:
            raise SpecError("no shapes were found to try it on. Give it `examples`")
        layouts, sizes = [*map(Layout, self._probe, self._dtypes)], (*self._probe[count:],)
        if "examples" in self._kernel.definition.parts:  # which spare it a trial at full size
            small = [Layout(tuple(min(n, _SMALL) for n in x.shape), x.dtype) for x in layouts]
            layouts = layouts if self._kernel.misfit(small, sizes) else small
        yield drawn(layouts), sizes
        yield drawn(layouts, is_positive=True), sizes  # where a root or a logarithm is finite

    def by_kernel(self, arrays: _Arrays, sizes: Sizes) -> tuple[_Arrays, _Arrays]:
        """The results followed by the gradients, and the cotangents that led to those."""
        roles = self._kernel.roles([*map(Layout.of, arrays)], sizes)
        outputs = (
            self._run(arrays, sizes, False) if self._has_forward else self._plain(arrays, sizes)
        )
        if not (self._has_backward and roles.is_differentiable):
            return outputs[: roles.results], []
        rng, results = np.random.default_rng(0), picked(outputs, roles.float_results)
        cotangents = [rounded(rng.integers(-2, 3, y.shape), y.dtype.name) for y in results]
        gradients = self._run([*arrays, *outputs[roles.first_saved :], *cotangents], sizes, True)
        return [*outputs[: roles.results], *gradients], cotangents

    def _plain(self, arrays: _Arrays, sizes: Sizes) -> _Arrays:
        return self._by_plain_form(arrays, sizes, [])

    def compare(self) -> None:
        # A new thread is outside whatever traces, transforms or autocasts the caller's code.
        with ThreadPoolExecutor(1) as pool:
            for example in self.examples():
                pool.submit(self._compare, *example).result()

    def _compare(self, arrays: _Arrays, sizes: Sizes) -> None:
        kernel, layouts = self._kernel, [*map(Layout.of, arrays)]
        found, cotangents = self.by_kernel(arrays, sizes)
        plain = self._by_plain_form(_widened(arrays), sizes, _widened(cotangents))
        results = kernel.slots(layouts, sizes, False)[1][: len(kernel.results(layouts, sizes))]
        gradients = [slot for slot in kernel.slots(layouts, sizes, True)[1] if slot.layout]
        floats = [float(ml_dtypes.finfo(name).eps) for name in self._dtypes if "float" in name]
        tolerance = kernel.definition.tolerance
        share = tolerance and tolerance + 4 * max(floats, default=0)
        for slot, got, expected in zip(results + gradients, found, plain, strict=False):
            if (at := _first_difference(got, expected, share)) is not None:
                given = shapes_in_words(kernel, layouts, sizes)
                raise SpecError(
                    f"it differs from the plain form for {given}: "
                    f"{slot.name} at {show(at)} is {got[at]:.6g}, should be {expected[at]:.6g}"
                )


def _widened(arrays: _Arrays) -> _Arrays:
    return [rounded(x, "float32") if x.dtype.name in ("float16", "bfloat16") else x for x in arrays]


def _first_difference(got: Array, expected: Array, share: float) -> tuple[int, ...] | None:
    if not (share and Layout.of(got).is_float):
        wrong = ~np.isclose(got.astype(float), expected, 0, 0, equal_nan=True)
    else:
        is_judged = np.abs(expected) < float(ml_dtypes.finfo(got.dtype).max)
        # A gradient that cancels has the error of its terms.
        slack = share * np.abs(expected).max(initial=0.01, where=is_judged)
        wrong = is_judged & ~np.isclose(got.astype(float), expected, 0, slack)
    return tuple(map(int, np.argwhere(wrong)[0])) if wrong.any() else None
