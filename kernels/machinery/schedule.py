"""`Schedule`: the launches of one pass, checked against their Triton functions and made plain."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from isolayer.kernels.machinery.bound import (
    BoundKernel,
    LaunchError,
    Layout,
    Sizes,
    Slot,
    as_launch_error,
    described,
    well_formed,
)
from isolayer.kernels.machinery.launch import Launch
from isolayer.spec.errors import Line

MAX_GRID = (2**31 - 1, 65_535, 65_535)
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_T = TypeVar("_T")


class GridError(LaunchError):
    """A grid has more programs than a GPU can start, or none."""

    def __init__(self, message: str, axis: int) -> None:
        super().__init__(message)
        self.axis = axis


@dataclass(frozen=True)
class Step:
    """One launch, with its heuristics applied and in one configuration."""

    function: Any  # from `triton.jit`
    pointers: Mapping[str, int]  # by parameter, a position among the schedule's buffers
    constants: Mapping[str, Any]  # every other parameter
    grid: tuple[int, int, int]
    settings: Mapping[str, int]  # the compiler's
    zeroed: frozenset[int]
    line: Line | None
    tuning_key: str = ""  # what its autotuner's choice may depend on

    @property
    def name(self) -> str:
        return self.function.__name__

    def arguments(self, buffers: Sequence[_T]) -> dict[str, Any]:
        given = {**self.constants, **{name: buffers[at] for name, at in self.pointers.items()}}
        return {name: given[name] for name in self.function.arg_names}

    def options(self, is_nvidia: bool) -> dict[str, Any]:
        """Triton warns if fusion is left to its default, which is about to change."""
        kept = {k: x for k, x in self.settings.items() if is_nvidia or k != "maxnreg"}
        return {**kept, "enable_fp_fusion": True}

    def scalar_types(self) -> dict[str, str]:
        """Triton's names, for the numbers that it would pass at run time. It compiles a 1 in."""
        numbers = {k: x for k, x in self.constants.items() if isinstance(x, int | float)}
        return {
            p.name: p.annotation_type or _scalar_type(numbers[p.name])
            for p in self.function.params
            if p.name in numbers and not p.is_constexpr
            if repr(numbers[p.name]) != "1" or p.annotation_type or p.do_not_specialize
        }


def _scalar_type(number: float) -> str:
    if isinstance(number, bool):
        return "u1"
    if isinstance(number, float):
        return "fp32"
    return "i32" if -(2**31) <= number < 2**31 else "i64" if number < 2**63 else "u64"


@dataclass(frozen=True)
class Schedule:
    buffers: tuple[Layout, ...]  # the inputs, the outputs and scratch memory, as launches hold them
    slots: tuple[Slot, ...]  # for each buffer; an output has the layout in which it is returned
    inputs: int
    outputs: int
    choices: tuple[tuple[Step, ...], ...]  # for each launch, each configuration

    @property
    def steps(self) -> list[Step]:
        return [first for first, *_ in self.choices]

    @property
    def has_choices(self) -> bool:
        return any(len(each) > 1 for each in self.choices)

    def choosing(self, launch: int, choice: int) -> Schedule:
        choices = [*self.choices]
        choices[launch] = (choices[launch][choice],)
        return dataclasses.replace(self, choices=tuple(choices))

    def holding(self, held: Callable[[Layout], Layout]) -> Schedule:
        """For a framework that lacks some dtypes."""
        slots = (slot._replace(layout=slot.layout and held(slot.layout)) for slot in self.slots)
        return dataclasses.replace(self, buffers=(*map(held, self.buffers),), slots=(*slots,))

    def filled(self) -> Iterator[tuple[int, Layout]]:
        """The position of each output, and the layout to return it in."""
        for at in range(self.inputs, self.inputs + self.outputs):
            yield at, self.slots[at].layout or self.buffers[at]


@functools.lru_cache(1024)
def schedule_of(
    kernel: BoundKernel, inputs: tuple[Layout, ...], sizes: Sizes, backward: bool
) -> Schedule:
    with as_launch_error():
        read, filled = kernel.slots(inputs, sizes, backward)
        # Arrays are told apart by identity, since two may well have one layout.
        slots = [s._replace(layout=s.layout and Layout(*s.layout)) for s in (*read, *filled)]
        given = [slot.layout for slot in slots]
        role = "triton_backward" if backward else "triton"
        found = kernel.call(role, given, sizes)
    launches = found if isinstance(found, list | tuple) else [found]
    if not launches or not all(isinstance(each, Launch) for each in launches):
        raise LaunchError(
            f"its `{role}` part returns {found!r}. Return a Launch, or a list of them"
        )
    builder = _Builder([slot for slot in slots if slot.layout], len(inputs))
    choices = tuple(builder.choices(launch, given) for launch in launches)
    return builder.schedule(choices, sum(slot.layout is not None for slot in filled))


class _Builder:
    def __init__(self, slots: list[Slot], inputs: int) -> None:
        self._slots, self._inputs = slots, inputs

    def choices(self, launch: Launch, given: Sequence[Layout | None]) -> tuple[Step, ...]:
        name = getattr(_innermost(launch.function), "__name__", repr(launch.function))
        place = f", at {launch._line.quoted()}" if launch._line else ""
        try:
            return tuple(self._steps(launch, given if launch.arrays is None else launch.arrays))
        except GridError as error:
            raise GridError(f"the launch of {name}: {error}{place}", error.axis) from None
        except Exception as error:
            raise LaunchError(f"the launch of {name}: {described(error)}{place}") from error

    def schedule(self, choices: tuple[tuple[Step, ...], ...], outputs: int) -> Schedule:
        steps = [step for each in choices for step in each]
        zeroed = {at for step in steps for at in step.zeroed}
        used = zeroed | {at for step in steps for at in step.pointers.values()}
        for at in {*range(self._inputs, self._inputs + outputs)} - used:
            raise LaunchError(f"no launch gets {self._slots[at].name}. Put it among the `arrays`")
        buffers = [slot.layout for slot in self._slots if slot.layout]
        for at in (at for at in zeroed if buffers[at].dtype in ("float16", "bfloat16")):
            buffers[at] = Layout(buffers[at].shape, "float32")
        return Schedule((*buffers,), (*self._slots,), self._inputs, outputs, choices)

    def _position(self, layout: object) -> int:
        if not isinstance(layout, Layout):
            raise LaunchError(f"{layout!r} is no array. Give numbers by name, in `constants`")
        if not any(slot.layout is layout for slot in self._slots):
            np.dtype(well_formed(layout).dtype)
            self._slots.append(Slot("scratch memory", layout))
        return next(at for at, slot in enumerate(self._slots) if slot.layout is layout)

    def _steps(self, launch: Launch, arrays: Sequence[Layout | None]) -> Iterator[Step]:
        function = _innermost(launch.function)
        if not hasattr(function, "arg_names"):
            raise LaunchError("it is no Triton function. Put @triton.jit on it")
        constants = {
            k: x.item() if isinstance(x, np.generic) else x for k, x in launch.constants.items()
        }
        settings = {k: x for k in _OPTIONS if (x := getattr(launch, k, None)) is not None}
        constants |= {k: x for k, x in settings.items() if k in function.arg_names}
        pointers = _pointer_names(launch.function, constants, len(arrays))
        by_name = dict(zip(pointers, arrays, strict=True))
        positions = {k: self._position(x) for k, x in by_name.items() if x is not None}
        for values, key, reset in _configured(launch.function, by_name | constants | settings):
            values = _defaults(function) | values
            zeroed = [launch.zeroed] if isinstance(launch.zeroed, Layout) else [*launch.zeroed]
            zeroed += (values[name] for name in reset)
            places = frozenset(self._position(x) for x in zeroed if x is not None)
            if inputs := [self._slots[at].name for at in places if at < self._inputs]:
                raise LaunchError(f"{inputs[0]} is an input, and cannot be zeroed")
            yield Step(
                function,
                positions,
                {name: values[name] for name in function.arg_names if name not in positions},
                _checked_grid(launch.grid(values) if callable(launch.grid) else launch.grid),
                {name: values[name] for name in _OPTIONS if values.get(name) is not None},
                places,
                launch._line,
                key,
            )


def _is_wrapper(function: Any) -> bool:
    """From `triton.autotune` or `triton.heuristics`."""
    return hasattr(function, "fn") and hasattr(function.fn, "arg_names")


def _innermost(function: Any) -> Any:
    return _innermost(function.fn) if _is_wrapper(function) else function


def _supplied(function: Any) -> set[str]:
    """The parameters that its wrappers fill in."""
    if not _is_wrapper(function):
        return set()
    tuned = (name for config in getattr(function, "configs", ()) for name in config.all_kwargs())
    return {*tuned, *getattr(function, "values", ()), *_supplied(function.fn)}


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function.fn).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _pointer_names(wrapped: Any, constants: Mapping[str, Any], count: int) -> list[str]:
    function, supplied = _innermost(wrapped), _supplied(wrapped)
    names = function.arg_names
    if unknown := [name for name in constants if name not in (*names, *_OPTIONS)]:
        raise LaunchError(f"it has no parameter {unknown[0]!r}. Its own are: {', '.join(names)}")
    if twice := [name for name in constants if name in supplied and name not in _OPTIONS]:
        raise LaunchError(f"its decorators choose {twice[0]}. Leave that out of `constants`")
    if arrays := [name for name, x in constants.items() if isinstance(x, Layout)]:
        raise LaunchError(f"{arrays[0]} is an array. Put it among the `arrays`")
    free = [name for name in names if name not in constants and name not in supplied]
    annotations = function.fn.__annotations__
    missing = [name for name in free[count:] if name not in _defaults(function)]
    missing += [name for name in free[:count] if "constexpr" in str(annotations.get(name))]
    if missing or len(free) < count:
        raise LaunchError(
            f"it gets {count} arrays, but {', '.join(free) or 'no parameters'} are left for them. "
            "Give each number in `constants`, and list the pointers' arrays in `arrays`"
        )
    return free[:count]


def _configured(
    function: Any, values: dict[str, Any], key: str = "", reset: tuple[str, ...] = ()
) -> Iterator[tuple[dict[str, Any], str, tuple[str, ...]]]:
    """For each configuration: every argument, what its choice depends on, and what to zero."""
    if not _is_wrapper(function):
        yield values, key, reset
    elif hasattr(function, "configs"):
        if function.user_defined_pre_hook or any(each.pre_hook for each in function.configs):
            raise LaunchError("a pre_hook needs PyTorch's tensors. Use `zeroed` in its place")
        key += repr([values.get(name) for name in function.keys])
        prune = function.early_config_prune
        keywords = {k: x for k, x in values.items() if not isinstance(x, Layout)}
        for config in prune(function.configs, values, **keywords) if prune else function.configs:
            own = values | config.all_kwargs()
            yield from _configured(function.fn, own, key, (*reset, *function.reset_to_zero))
    else:
        values = dict(values)
        for name, heuristic in function.values.items():
            values[name] = heuristic(_defaults(_innermost(function)) | values)
        yield from _configured(function.fn, values, key, reset)


def _checked_grid(given: Any) -> tuple[int, int, int]:
    grid = (*given,) if isinstance(given, list | tuple) else (given,)
    if not 1 <= len(grid) <= 3 or not all(isinstance(size, Integral) for size in grid):
        raise LaunchError(f"its grid is {given!r}. Give one to three whole numbers")
    for axis, (size, most) in enumerate(zip(grid, MAX_GRID, strict=False)):
        if not 1 <= size <= most:
            fix = ". Put what can grow on axis 0" if axis and size > most else ""
            problem = f"its grid is {grid}, but axis {axis} takes 1 to {most:,} programs{fix}"
            raise GridError(problem, axis)
    x, y, z = map(int, (*grid, 1, 1)[:3])
    return x, y, z
