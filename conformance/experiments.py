"""What a worker does to a model, and what it reports. All judging is left to the caller."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends import driving, load, save
from isolayer.backends.lowering import model_maker
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.dispatch import (
    BrokenKernelError,
    KernelUnavailableError,
    UnfitMachineError,
)
from isolayer.backends.runtime.models import places
from isolayer.conformance import ports
from isolayer.conformance.cases import Case, laid_out
from isolayer.conformance.costs import BULKY
from isolayer.conformance.subject import Subject
from isolayer.conformance.tape import Source
from isolayer.conformance.warming import warm_twin
from isolayer.spec import Layer, SpecError
from isolayer.spec.errors import failing_line
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import Program
from isolayer.spec.ir.shapes import show

TIMEOUT = 300.0  # seconds for one experiment
Arrays: TypeAlias = dict[str, NDArray[Any]]
# (program, backend) -> a function that takes the keywords of `lower`.
Maker: TypeAlias = Callable[[Program, str], Callable[..., Any]]


@dataclass(frozen=True)
class Job:
    spec: Layer
    seed: int
    port: ports.Port | None = None
    maker: Maker = model_maker
    timeout: float = TIMEOUT


@dataclass(frozen=True)
class Experiment:
    """One call with its gradients, and what happens to the model around it."""

    case: Case
    upstream: Sequence[NDArray[Any] | None]
    manner: str
    kernels: str
    precision: str = "float32"
    moves: bool = False
    warms_up: bool = False  # a call with other values comes first, for a compiler to remember
    trains: bool = False
    restores: bool = False  # the values reach the model through the framework's own checkpoint
    loads: Path | None = None  # or from this file
    saves: Path | None = None  # in place of the call
    records: bool = False  # every array that the framework computes on the way


@dataclass
class Observation:
    """NumPy arrays, under the spec's paths and in its layout. An error leaves the rest unfilled."""

    before: Arrays = field(default_factory=dict)
    trainables: set[str] = field(default_factory=set)
    extra_trainables: Sequence[str] = ()  # by the model's own names, which may be the spec's too
    outputs: list[NDArray[Any]] = field(default_factory=list)
    gradients: dict[Source, NDArray[Any]] = field(default_factory=dict)
    overwritten: Sequence[str] = ()  # arguments
    tracked: Sequence[str] = ()  # fields that require a gradient after the call
    after_call: Arrays = field(default_factory=dict)
    trained: Arrays = field(default_factory=dict)
    device: str | None = None
    misplaced: list[tuple[str | None, str]] = field(default_factory=list)
    intermediates: list[NDArray[Any]] = field(default_factory=list)
    error: str | None = None
    has_crashed: bool = False
    has_broken_kernel: bool = False  # which is the error
    refusal: str | None = None  # why the experiment cannot be made here
    is_machine_unfit: bool = False  # for GPU kernels, which is the refusal


class Bench:
    """Makes the models of one job on one backend."""

    def __init__(self, backend: str, job: Job) -> None:
        self._job, self._driver = job, find_backend(backend).driver
        self._subject = Subject(job.spec, job.seed)
        self.is_bulky = self._subject.weights > BULKY
        self._homes = ports.homes(job.port, self._subject.fields)
        self._make = None if job.port else job.maker(self._subject.program, backend)
        driver = self._new_driver("off")
        if job.port and self._homes and self._new_driver("off").model is driver.model:
            raise SpecError(
                "the port's function gave the same model twice. Have it build a new one."
            )
        for path, home in self._homes.items():
            if job.port and driver.array(home.path) is not driver.array(home.path):
                raise SpecError(
                    f"the model computes {home.path} each time it is read, so no case's values can "
                    f'be stored there. Name the stored array: Port(make, names={{"{path}": ...}}).'
                )
            shape = getattr(driver.array(home.path), "shape", None)
            if shape is None or tuple(shape) != home.shape:
                found = "is no array" if shape is None else f"has shape {show(shape)}"
                raise SpecError(
                    f"the model's {home.path} {found}, but should have shape "
                    f"{show(home.shape)}. If it is laid out otherwise, say how: "
                    f'Port(make, names={{"{path}": ("{home.path}", np.transpose)}}).'
                )

    def _new_driver(self, kernels: str, seed_offset: int = 0) -> driving.Driver:
        def make(**options: Any) -> Any:
            if self._job.port:
                return ports.build(self._job.port, self._job.spec)
            assert self._make
            return self._make(
                seed=self._job.seed + seed_offset, kernels=kernels, random="portable", **options
            )

        return self._driver(make, [home.path for home in self._homes.values()])

    def observe(self, experiment: Experiment) -> Observation:
        seen = Observation()
        try:
            with self._driver.allowing(experiment.precision):
                self._perform(experiment, seen)
        except (driving.NotApplicableError, KernelUnavailableError) as error:
            seen.refusal, seen.is_machine_unfit = str(error), isinstance(error, UnfitMachineError)
        except BrokenKernelError as error:
            seen.error, seen.has_broken_kernel = str(error), True
        except Exception as error:
            seen.error = f"it raised {described(error)}"
        return seen

    def _perform(self, experiment: Experiment, seen: Observation) -> None:
        call, driver = self._invocation(experiment), self._prepared(experiment)
        if experiment.saves:
            save(driver.model, experiment.saves)
            return
        with contextlib.ExitStack() as stack:
            device = None
            if experiment.moves:
                device, seen.device = stack.enter_context(driver.second_device())
                driver.move(device)
                own = {path: home.path for path, home in self._homes.items()}
                own |= {path: path for path in places(driver.model)} if driver.is_generated else {}
                arrays = {path: driver.array(own_path) for path, own_path in own.items()}
                seen.misplaced = _misplaced(driver, "the move left it", arrays, device)
                if seen.misplaced:
                    return
            seen.before = self._read(driver)
            trainables = driver.trainables()
            seen.trainables = {p for p, home in self._homes.items() if home.path in trainables}
            seen.extra_trainables = sorted(trainables - set(driver.paths))
            if experiment.records:
                outcome, computed = driver.record(call)
                seen.intermediates = [*map(driver.to_numpy, computed)]
            else:
                outcome = driver.differentiate(call, experiment.manner, device)
            seen.outputs = [*map(driver.to_numpy, outcome.outputs)]
            seen.overwritten = outcome.overwritten
            seen.tracked = [p for p, home in self._homes.items() if home.path in outcome.tracked]
            by_path = {p: outcome.field_gradients.get(h.path) for p, h in self._homes.items()}
            for name, gradient in outcome.input_gradients.items():
                if gradient is not None:
                    seen.gradients[Source(name, False)] = driver.to_numpy(gradient)
            for path, home in self._homes.items():
                if (gradient := by_path[path]) is not None:
                    seen.gradients[Source(path, True)] = home.field_in(driver.to_numpy(gradient))
            seen.after_call = self._read(driver, seen.before)
            if experiment.moves:
                gradients = {**by_path, **outcome.input_gradients}
                seen.misplaced = [
                    *_misplaced(driver, "the output is", dict(enumerate(outcome.outputs)), device),
                    *_misplaced(driver, "its gradient is", gradients, device),
                    *_misplaced(
                        driver, "the call used a variable", dict(enumerate(outcome.used)), device
                    ),
                ]
        if experiment.trains:
            driver.train()
            seen.trained = self._read(driver)

    def _prepared(self, experiment: Experiment) -> driving.Driver:
        """A model that holds the case's values."""
        case, subject = experiment.case, self._subject
        if experiment.loads:
            driver = self._new_driver(experiment.kernels, seed_offset=1)
            driver.model = load(driver.model, experiment.loads)
            return driver
        driver, arrays = self._new_driver(experiment.kernels), subject.arrays(case)
        if experiment.warms_up:
            # A port may hold state that no case overwrites.
            if not (self._job.port or self.is_bulky):
                infers = all(g is None for g in experiment.upstream)
                driver = warm_twin(driver, case, experiment.kernels, experiment.manner, infers)
            others = {
                name: np.array(np.flip(x)) if isinstance(x, np.ndarray) else x
                for name, x in case.arguments.items()
            }
            first = dataclasses.replace(
                experiment, case=dataclasses.replace(case, arguments=others)
            )
            self._write(driver, subject.initial)
            # A port may refuse these, as unsorted. Any real fault comes back in the next call.
            with contextlib.suppress(Exception):
                driver.differentiate(self._invocation(first), experiment.manner)
            driver.write(subject.streams if driver.is_generated else {})
        # A generated model must have the initial values by itself.
        self._write(driver, arrays if self._job.port or experiment.warms_up else case.fields)
        if experiment.restores:
            source, driver = driver, self._new_driver(experiment.kernels)
            self._write(driver, {path: np.asarray(x == 0) for path, x in arrays.items()})
            driver.restore(source)
        if experiment.precision != "float32":
            fixed = [path for path, f in subject.fields.items() if f.dtype != dtypes.FLOAT]
            driver.cast(experiment.precision, [self._homes[path].path for path in fixed])
        return driver

    def _write(self, driver: driving.Driver, arrays: Mapping[str, NDArray[Any]]) -> None:
        driver.write(ports.stored(self._homes, arrays))

    def _read(self, driver: driving.Driver, earlier: Arrays | None = None) -> Arrays:
        """An array that equals its `earlier` one is that one, and so is sent only once."""
        found = {}
        for path, home in self._homes.items():
            x = home.field_in(driver.to_numpy(driver.array(home.path)))
            old = earlier[path] if earlier else None
            is_same = old is not None and old.dtype == x.dtype and np.array_equal(old, x)
            found[path] = old if old is not None and is_same else x
        return found

    def _invocation(self, experiment: Experiment) -> driving.Invocation:
        case, arguments, open_shapes = experiment.case, {}, {}
        parameters = self._subject.methods[case.method].parameters
        for parameter in parameters:
            name, given = parameter.name, case.arguments[parameter.name]
            if given is not None and parameter.pattern:
                extra = given.ndim - len(parameter.pattern.entries)
                open_shapes[name] = [
                    entry if isinstance(entry, int) else None
                    for entry in parameter.pattern.entries
                    for _ in range(extra + 1 if is_group(entry) else 1)
                ]
                arguments[name] = laid_out(given, case.layout)
            elif given is not None:
                arguments[name] = given
        by_position = [p.name in arguments and not p.keyword_only for p in parameters]
        upstream = [None if g is None else laid_out(g, case.layout) for g in experiment.upstream]
        positional = [*by_position, False].index(False)
        return driving.Invocation(
            case.method, case.training, arguments, upstream, positional, open_shapes
        )


def _misplaced(
    driver: driving.Driver, what: str, arrays: Mapping[Any, Any], device: Any
) -> list[tuple[str | None, str]]:
    found = {name: driver.device_of(x) for name, x in arrays.items() if x is not None}
    return [
        (name if isinstance(name, str) else None, f"{what} on {own}, not on {device}")
        for name, own in found.items()
        if own != device
    ]


def described(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()[:1500]
    line = failing_line(error)
    return f"{text} (at {line.quoted()})" if line else text
