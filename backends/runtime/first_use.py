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

_ROUNDING = 2e-3  # of a card's TF32 products in two orders, as a share of the largest entry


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


def has_independent_rows(
    kernel: BoundKernel, layouts: Sequence[Layout], sizes: Sizes, by_plain_form: _ByPlainForm
) -> bool:
    """`batched` does not say how many axes lead. Attention to one sequence has none, say."""
    pair, single = (kernel.with_rows(layouts, rows) for rows in (2, 1))
    if not (kernel.fits(*pair, *sizes) and kernel.fits(*single, *sizes)):
        return False
    arrays = _widened(drawn(pair, is_positive=True))
    rows = [
        [x[at : at + 1] if own else x for x, own in zip(arrays, kernel.batched, strict=True)]
        for at in range(2)
    ]
    with ThreadPoolExecutor(1) as pool:  # which is outside the caller's trace and mesh
        together, *apart = pool.map(lambda x: by_plain_form(x, sizes, []), [arrays, *rows])
    return all(
        _first_difference(np.concatenate(parts), whole, _ROUNDING) is None
        for whole, *parts in zip(together, *apart, strict=True)
    )


def check_batched(
    kernel: BoundKernel, layouts: Sequence[Layout], sizes: Sizes, by_plain_form: _ByPlainForm
) -> None:
    """`vmap` makes one call for all its examples, which must not mix them."""
    is_shared = [not own for own in kernel.batched]
    if all(kernel.takes_as_rows(layouts, sizes, is_shared, rows) for rows in (1, 2)):
        pairs = zip(layouts, kernel.batched, strict=True)
        longer = [Layout((2, *x.shape), x.dtype) if own else x for x, own in pairs]
        if not has_independent_rows(kernel, longer, sizes, by_plain_form):
            raise SpecError("one row's result depends on another row. Leave out `batched`")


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
        kernel = self._kernel
        rounded_own = (([*map(rounded, x, self._dtypes)], sizes) for x, sizes in kernel.examples())
        own = [
            (x, sizes) for x, sizes in rounded_own if not kernel.misfit([*map(Layout.of, x)], sizes)
        ]
        if own:
            yield from own
            return
        has_examples = "examples" in kernel.definition.parts
        if has_examples and not kernel.definition.is_verified:  # it may need values like theirs
            wanted = ", ".join([*kernel.arguments, *kernel.sizes])
            shapes = f", with shapes such as {self._probe}" if self._probe else ""
            raise SpecError(f"none of its `examples` suits this call. Add one of {wanted}{shapes}")
        layouts, sizes = self._accepted_probe()
        if has_examples:  # which spare it a trial at full size
            small = [Layout(tuple(min(n, _SMALL) for n in x.shape), x.dtype) for x in layouts]
            layouts = layouts if kernel.misfit(small, sizes) else small
        yield drawn(layouts), sizes
        yield drawn(layouts, is_positive=True), sizes  # where a root or a logarithm is finite

    def _accepted_probe(self) -> tuple[list[Layout], Sizes]:
        """On a GPU, nothing else would keep a launch from shapes that `accepts` refuses."""
        if self._probe is not None:
            shapes, sizes = self._probe[: len(self._dtypes)], self._probe[len(self._dtypes) :]
            for changes in _changes({size for shape in shapes for size in shape}):
                changed = (tuple(changes.get(size, size) for size in shape) for shape in shapes)
                layouts = [*map(Layout, changed, self._dtypes)]
                if not self._kernel.misfit(layouts, (*sizes,)):
                    return layouts, (*sizes,)
        raise SpecError("no shapes were found to try it on. Give it `examples`")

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
        if not self._kernel.definition.is_verified:
            arrays, sizes = example
            check_batched(self._kernel, [*map(Layout.of, arrays)], sizes, self._by_plain_form)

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


def _changes(sizes: set[int]) -> Iterator[dict[int, int]]:
    """None at first, and then a usual block in place of each size in turn."""
    yield {}
    yield from ({size: block} for block in (16, 64, 128, 256) for size in sorted(sizes))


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
