"""What a user's Triton code shows with no framework: at sizes too large to run, and compiled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from isolayer.backends.lowering import lower
from isolayer.backends.runtime.dispatch import as_tuple
from isolayer.backends.runtime.first_use import check_batched
from isolayer.conformance.cases.trials import alone, examples_of, has_triton, schedules
from isolayer.conformance.checks.verdicts import first_of
from isolayer.kernels.machinery import triton_ir
from isolayer.kernels.machinery.bound import LaunchError, as_launch_error
from isolayer.kernels.machinery.examples import drawn
from isolayer.kernels.machinery.forms import bound, inputs_of
from isolayer.kernels.machinery.host import shapes_in_words
from isolayer.kernels.machinery.schedule import GridError, Schedule
from isolayer.spec.errors import Line, SpecError
from isolayer.spec.ir.values import Array
from isolayer.spec.tracing.kernel_forms import KernelForm
from isolayer.spec.tracing.kernel_shapes import Label, Shapes, ShapeSearch

_NVIDIA_CARDS, _AMD_CARD = ("sm_80", "sm_90", "sm_100"), "gfx942"
_HUGE = 5 << 29  # entries, which is well past what 32 bits count
_LONG = 70_001  # past what a grid takes on its second and third axis
_LOOPING = 4099  # enough for a loop over blocks to turn


class Inspection(NamedTuple):
    faults: list[str]
    notes: list[str]


def inspect_kernel(form: KernelForm) -> Inspection:
    inspector = _Inspector(form)
    if inspector.kernel.definition.is_verified or not has_triton(inspector.kernel):
        return Inspection([], [])
    return inspector.run()


class _Inspector:
    def __init__(self, form: KernelForm) -> None:
        self._form, self.kernel, self._search = form, bound(form), ShapeSearch(form)
        self._notes: list[str] = []
        self._examples = [
            dict(zip(dict(form.operands), [*(x.shape for x in arrays), *sizes], strict=True))
            for arrays, sizes in examples_of(form, self.kernel)
        ]

    def run(self) -> Inspection:
        usual = self._search.usual
        usual = usual if usual and self._takes(usual) else next(iter(self._examples), None)
        if usual is None:
            problem = "no shapes were found to try it on. Give it `examples`"
            return Inspection([f"the {self.kernel.name} kernel: {problem}"], [])
        searches = self._grids(), self._offsets(), self._sums(usual), self._cards(usual)
        faults = (next(x, None) for x in (*searches, self._configurations(), self._rows(usual)))
        return Inspection([*filter(None, faults)], self._notes)

    def _takes(self, shapes: Shapes, dtype: str = "float32") -> bool:
        layouts, sizes = inputs_of(self._form, shapes, dtype)
        has_dtypes = all(x.dtype in self.kernel.definition.dtypes for x in layouts if x.is_float)
        return has_dtypes and not self.kernel.misfit(layouts, sizes)

    def _fault(self, shapes: Shapes, problem: object, dtype: str = "float32") -> str:
        given = shapes_in_words(self.kernel, *inputs_of(self._form, shapes, dtype))
        return f"the {self.kernel.name} kernel, for {given}: {problem}"

    def _launches(self, shapes: Shapes, dtype: str = "float32") -> Iterator[tuple[Schedule, int]]:
        """Each configuration of each launch of each pass."""
        for schedule in schedules(bound(self._form, dtype), self._form, shapes, dtype):
            for launch, choices in enumerate(schedule.choices):
                yield from ((schedule.choosing(launch, at), launch) for at in range(len(choices)))

    def _leading(self) -> list[Label]:
        """The first argument's open axes, but for the last of several: rows, and not widths."""
        labels = self._search.labels(self.kernel.arguments[0])
        return [label for label in labels[:-1] or labels if not isinstance(label, int)]

    def _huge(self) -> Iterator[Shapes]:
        """Each leading axis in turn, just long enough for an argument or a result to be huge."""
        for label in self._leading():
            for power in range(10, 33):
                shapes = self._search.shapes({label: 1 << power})
                if not (shapes and self._takes(shapes)):
                    continue
                layouts, sizes = inputs_of(self._form, shapes)
                if max(x.size for x in (*layouts, *self.kernel.results(layouts, sizes))) >= _HUGE:
                    yield shapes
                    break

    def _grids(self) -> Iterator[str]:
        longer = (self._search.shapes({label: _LONG}) for label in self._search.open_labels())
        for shapes in (*(each for each in longer if each and self._takes(each)), *self._huge()):
            try:
                [*self._launches(shapes)]
            except LaunchError as error:  # any other is a refusal, and so no silent fault
                if isinstance(error, GridError) and error.axis:
                    yield self._fault(shapes, error)

    def _in_code(
        self, shapes: Shapes, dtype: str, find: Callable[..., triton_ir.Fault | None]
    ) -> Iterator[str]:
        """The place of each fault. A block may be too large to compile at such a size."""
        from isolayer.kernels.machinery import ptx

        with contextlib.suppress(LaunchError), as_launch_error():
            for schedule, launch in self._launches(shapes, dtype):
                step = schedule.steps[launch]
                if fault := find(ptx.triton_ir(schedule, launch), step.grid):
                    yield _place(step.name, fault.line)

    def _offsets(self) -> Iterator[str]:
        fix = "Widen it first, as in tl.program_id(0).to(tl.int64)"
        for shapes in self._huge():
            for place in self._in_code(shapes, "float32", triton_ir.wrapped_offset):
                yield self._fault(shapes, f"an offset overflows 32 bits {place}. {fix}")

    def _sums(self, usual: Shapes) -> Iterator[str]:
        labels = self._search.open_labels()
        longer = self._search.shapes(dict.fromkeys(labels, _LOOPING))
        dtype = next((x for x in self.kernel.definition.dtypes if "16" in x), "float32")
        fix = "Convert to tl.float32 first, and list an atomic sum's array as `zeroed`"
        for shapes in (each for each in (usual, longer) if each and self._takes(each, dtype)):
            for place in self._in_code(
                shapes, dtype, lambda code, _: triton_ir.sum_in_16_bits(code)
            ):
                yield self._fault(shapes, f"it adds up in 16 bits {place}. {fix}", dtype)

    def _cards(self, shapes: Shapes) -> Iterator[str]:
        """Every dtype for one card, and the first for the others."""
        taken = [x for x in self.kernel.definition.dtypes if self._takes(shapes, x)]
        first = sorted(taken, key=lambda dtype: dtype != "float32")[:1]
        for card in _NVIDIA_CARDS:
            for dtype in taken if card == "sm_90" else first:
                if problem := self._compile(shapes, dtype, card):
                    yield self._fault(shapes, f"it does not compile for {card}: {problem}", dtype)
        if first and self._compile(shapes, first[0], _AMD_CARD):
            self._notes.append(
                f"the {self.kernel.name} kernel does not compile for AMD's {_AMD_CARD}"
            )

    def _compile(self, shapes: Shapes, dtype: str, card: str) -> str | None:
        from isolayer.kernels.machinery import ptx

        try:
            with as_launch_error():
                for schedule in schedules(bound(self._form, dtype), self._form, shapes, dtype):
                    for launch in range(len(schedule.steps)):
                        ptx.compile_launch(schedule, launch, card)
        except LaunchError as error:
            return str(error)
        return None

    def _rows(self, shapes: Shapes) -> Iterator[str]:
        """The interpreter has no first use, which would show this."""

        def by_reference(
            arrays: Sequence[Array], sizes: tuple[int, ...], _: object
        ) -> Sequence[Array]:
            return as_tuple(lower(alone(self._form, arrays, sizes), "numpy")(*arrays))

        try:
            check_batched(self.kernel, *inputs_of(self._form, shapes), by_reference)
        except SpecError as error:
            yield self._fault(shapes, error)

    def _configurations(self) -> Iterator[str]:
        """The backends interpret an autotuner's first one, and the others must agree with that."""
        for shapes in self._examples:
            with contextlib.suppress(LaunchError):  # which the backends have shown
                for schedule in schedules(self.kernel, self._form, shapes):
                    if schedule.has_choices:
                        yield from (self._fault(shapes, x) for x in self._disagreements(schedule))

    def _disagreements(self, schedule: Schedule) -> Iterator[str]:
        from isolayer.kernels.machinery.interpreter import interpret

        inputs = drawn(schedule.buffers[: schedule.inputs], is_positive=True)
        usual = interpret(schedule, inputs)
        for launch, choices in enumerate(schedule.choices):
            for at in range(1, len(choices)):
                which = f"with configuration {at} of {choices[at].name}"
                try:
                    found = interpret(schedule.choosing(launch, at), inputs)
                except LaunchError as error:
                    yield f"{which}, {error}"
                    continue
                for (place, _), got, expected in zip(schedule.filled(), found, usual, strict=True):
                    slot, share = schedule.slots[place], self.kernel.definition.tolerance
                    slack = share * np.abs(expected).max(initial=0, where=np.isfinite(expected))
                    wrong = ~np.isclose(got, expected, 0, slack, equal_nan=True)
                    if not slot.is_residual and (problem := first_of(wrong, got, expected)):
                        yield f"{which}, {slot.name} {problem}"


def _place(function: str, line: Line | None) -> str:
    return f"in {function}, at {line.quoted()}" if line else f"in {function}"
