"""`Executor`: performs experiments inside a worker process. The caller does all the judging."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from isolayer.backends import load, save
from isolayer.backends.lowering import model_maker
from isolayer.backends.runtime.dispatch import (
    BrokenKernelError,
    KernelUnavailableError,
    UnfitMachineError,
)
from isolayer.backends.runtime.models import places
from isolayer.conformance.cases.arrays import laid_out
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.cases.shapes import axis_labels, size_names
from isolayer.conformance.cases.tape import Source
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.checks.experiments import Experiment, Observation
from isolayer.conformance.workers import ports
from isolayer.conformance.workers.compiled_models import reuse_compiled
from isolayer.conformance.workers.drivers import base, find_driver
from isolayer.kernels.machinery import host
from isolayer.spec import Layer, SpecError
from isolayer.spec.errors import failing_line
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Program
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.signatures import arguments_of
from isolayer.spec.ir.values import Array

TIMEOUT = 300.0  # seconds for one experiment
# (program, backend) -> a function that takes the keywords of `lower`.
Maker: TypeAlias = Callable[[Program, str], Callable[..., object]]


@dataclass(frozen=True)
class Job:
    """What a worker makes its models from, for any number of experiments."""

    spec: Layer
    seed: int
    port: ports.Port | None = None
    maker: Maker = model_maker
    timeout: float = TIMEOUT
    compute: str | None = None


class Executor:
    """Makes the models of one job on one backend."""

    def __init__(self, backend: str, job: Job) -> None:
        self._job, self._driver = job, find_driver(backend)
        host.GUARDS_EVERY_CALL = True
        self._traced = TracedSpec(job.spec, job.seed, job.compute)
        self.is_bulky = self._traced.weights > BULKY
        self._locations = ports.locations(job.port, self._traced.fields)
        self._own_paths = {path: location.path for path, location in self._locations.items()}
        self._make = None if job.port else job.maker(self._traced.program, backend)
        driver = self._new_driver("off")
        self.domains = self._domains(getattr(driver.model, ports.EXAMPLE, None))
        self._check_locations(driver)

    def _domains(self, largest: dict[str, int] | None) -> dict[str, tuple[int, float]] | None:
        """PyTorch refuses an index out of range, and most modules an empty batch."""
        if largest is None:
            return None
        methods = self._traced.methods.values()
        sizes = {name: (1, math.inf) for method in methods for name in size_names(method)}
        given = {parameter.name for method in methods for parameter in method.parameters}
        return {**sizes, **{name: (0, n) for name, n in largest.items() if name in given}}

    def _check_locations(self, driver: base.AnyDriver) -> None:
        """Refuses a model that does not store each field where and as the port says."""
        job = self._job
        if job.port and self._locations and self._new_driver("off").model is driver.model:
            raise SpecError(
                "the port's function gave the same model twice. Have it build a new one."
            )
        for path, location in self._locations.items():
            if job.port and driver.array(location.path) is not driver.array(location.path):
                raise SpecError(
                    f"the model computes {location.path} each time it is read, so no case's values "
                    "can be stored there. Name the stored array: "
                    f'Port(make, names={{"{path}": ...}}).'
                )
            shape = getattr(driver.array(location.path), "shape", None)
            if shape is None or tuple(shape) != location.shape:
                found = "is no array" if shape is None else f"has shape {show(shape)}"
                raise SpecError(
                    f"the model's {location.path} {found}, but should have shape "
                    f"{show(location.shape)}. If it is laid out otherwise, say how: "
                    f'Port(make, names={{"{path}": ("{location.path}", np.transpose)}}).'
                )

    def _new_driver(self, kernels: str, seed_offset: int = 0) -> base.AnyDriver:
        def make(**options: str) -> object:
            if self._job.port:
                return ports.build(self._job.port, self._job.spec)
            assert self._make
            return self._make(
                seed=self._job.seed + seed_offset, kernels=kernels, random="portable", **options
            )

        return self._driver(make, list(self._own_paths.values()))

    def observe(self, experiment: Experiment) -> Observation:
        seen = Observation()
        try:
            with self._driver.allowing(experiment.precision):
                self._perform(experiment, seen)
        except (base.NotApplicableError, KernelUnavailableError) as error:
            seen.refusal, seen.is_machine_unfit = str(error), isinstance(error, UnfitMachineError)
        except BrokenKernelError as error:
            seen.error, seen.has_broken_kernel = str(error), True
        except Exception as error:
            seen.error = f"it raised {describe_error(error)}"
        return seen

    def _perform(self, experiment: Experiment, seen: Observation) -> None:
        call, driver = self._invocation(experiment), self._prepared(experiment)
        if experiment.saves:
            save(driver.model, experiment.saves)
            return
        if experiment.moves:
            with driver.second_device() as (device, seen.device):
                seen.misplaced = self._move(driver, device)
                if seen.misplaced:
                    return
                self._call(driver, call, experiment, seen, device)
        else:
            self._call(driver, call, experiment, seen)
        if experiment.trains:
            driver.train()
            seen.trained = self._read(driver)

    def _move(self, driver: base.AnyDriver, device: object) -> list[tuple[str | None, str]]:
        """Moves the model, and returns what was left behind."""
        driver.move(device)
        own = dict(self._own_paths)
        if driver.is_generated:
            own |= {path: path for path in places(driver.model)}
        arrays = {path: driver.array(own_path) for path, own_path in own.items()}
        return _misplaced(driver, "the move left it", arrays, device)

    def _call(
        self,
        driver: base.AnyDriver,
        call: base.Invocation,
        experiment: Experiment,
        seen: Observation,
        device: object = None,
    ) -> None:
        """Makes the forward and backward pass, and fills in what it shows."""
        seen.before, trainables = self._read(driver), driver.trainables()
        seen.trainables = {path for path, own in self._own_paths.items() if own in trainables}
        seen.extra_trainables = sorted(trainables - set(driver.paths))
        if experiment.records:
            outcome, computed = driver.record(call)
            seen.intermediates = [*map(driver.to_numpy, computed)]
        else:
            outcome = driver.differentiate(call, experiment.execution, device)
        seen.outputs = [*map(driver.to_numpy, outcome.outputs)]
        seen.output_paths = call.result.paths() if call.result else ()
        seen.overwritten = outcome.overwritten
        seen.tracked = [path for path, own in self._own_paths.items() if own in outcome.tracked]
        by_path = {path: outcome.field_gradients.get(own) for path, own in self._own_paths.items()}
        for name, gradient in outcome.input_gradients.items():
            if gradient is not None:
                seen.gradients[Source(name, False)] = driver.to_numpy(gradient)
        for path, gradient in by_path.items():
            if gradient is not None:
                whole = driver.to_numpy(gradient)
                seen.gradients[Source(path, True)] = self._locations[path].field_in(whole)
        seen.after_call = self._read(driver, seen.before)
        if experiment.moves:
            outputs, used = dict(enumerate(outcome.outputs)), dict(enumerate(outcome.used))
            gradients = {**by_path, **outcome.input_gradients}
            seen.misplaced = [
                *_misplaced(driver, "the output is", outputs, device),
                *_misplaced(driver, "its gradient is", gradients, device),
                *_misplaced(driver, "the call used a variable", used, device),
            ]

    def _prepared(self, experiment: Experiment) -> base.AnyDriver:
        """A model that holds the case's values."""
        case, traced = experiment.case, self._traced
        # No checkpoint restores these, and the expected results depend on them.
        unsaved = {k: x for k, x in traced.arrays(case).items() if not traced.fields[k].saved}
        if experiment.loads:
            driver = self._new_driver(experiment.kernels, seed_offset=1)
            driver.model = load(driver.model, experiment.loads)
            self._write(driver, unsaved)
            return driver
        driver, arrays = self._new_driver(experiment.kernels), traced.arrays(case)
        if experiment.warms_up:
            # A port may hold state that no case overwrites.
            if not (self._job.port or self.is_bulky):
                infers = all(g is None for g in experiment.upstream)
                driver = reuse_compiled(
                    driver, case, experiment.kernels, experiment.execution, infers
                )
            others = {
                name: np.array(np.flip(x)) if isinstance(x, np.ndarray) else x
                for name, x in case.arguments.items()
            }
            first = dataclasses.replace(
                experiment, case=dataclasses.replace(case, arguments=others)
            )
            self._rehearse(driver, first, traced.initial)
        if experiment.rewires:
            self._rehearse(driver, experiment, {k: _rewired(x) for k, x in arrays.items()})
        # A generated model must have the initial values by itself.
        needs_all = self._job.port or experiment.warms_up or experiment.rewires
        self._write(driver, arrays if needs_all else case.fields)
        if experiment.restores:
            source, driver = driver, self._new_driver(experiment.kernels)
            self._write(driver, {path: np.asarray(x == 0) for path, x in arrays.items()})
            driver.restore(source)
            self._write(driver, unsaved)
        if experiment.precision != "float32":
            fixed = [path for path, f in traced.fields.items() if f.dtype != dtypes.FLOAT]
            driver.cast(experiment.precision, [self._own_paths[path] for path in fixed])
        return driver

    def _rehearse(
        self, driver: base.AnyDriver, experiment: Experiment, arrays: Mapping[str, Array]
    ) -> None:
        self._write(driver, arrays)
        # A port may refuse these, as unsorted. Any real fault comes back in the next call.
        with contextlib.suppress(Exception):
            driver.differentiate(self._invocation(experiment), experiment.execution)
        driver.write(self._traced.streams if driver.is_generated else {})

    def _write(self, driver: base.AnyDriver, arrays: Mapping[str, Array]) -> None:
        driver.write(ports.stored(self._locations, arrays))

    def _read(
        self, driver: base.AnyDriver, earlier: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """An array that equals its `earlier` one is that one, and so is sent only once."""
        found = {}
        for path, location in self._locations.items():
            x = location.field_in(driver.to_numpy(driver.array(location.path)))
            old = earlier[path] if earlier else None
            is_same = old is not None and old.dtype == x.dtype and np.array_equal(old, x)
            found[path] = old if old is not None and is_same else x
        return found

    def _invocation(self, experiment: Experiment) -> base.Invocation:
        case, arguments, open_shapes = experiment.case, {}, {}
        parameters = self._traced.methods[case.method].parameters
        for parameter in parameters:
            name, given = parameter.name, case.arguments[parameter.name]
            if isinstance(given, np.ndarray) and (pattern := parameter.pattern):
                open_shapes[name] = _open_shape(pattern, given.ndim)
                if self._job.port and pattern.dtype == dtypes.INT and not pattern.stored:
                    given = given.astype(np.int64)  # a port need take no other kind
                arguments[name] = laid_out(given, case.layout)
            elif given is not None:
                arguments[name] = given
        passed = [(x, x.leaves[0].name in arguments) for x in arguments_of(parameters)]
        by_position = [is_given and not x.leaves[0].keyword_only for x, is_given in passed]
        nests = tuple((x.name, x.nest) for x, is_given in passed if is_given and not x.nest.is_leaf)
        upstream = [None if g is None else laid_out(g, case.layout) for g in experiment.upstream]
        positional = [*by_position, False].index(False)
        return base.Invocation(
            case.method,
            case.training,
            arguments,
            upstream,
            positional,
            open_shapes,
            nests,
            self._traced.graph(case).nest,
        )


def _open_shape(pattern: Pattern, rank: int) -> list[int | None]:
    if pattern.broadcasts:
        return [None] * rank
    return [size if isinstance(size, int) else None for size, _ in axis_labels(pattern, rank)]


def _rewired(x: Array) -> Array:
    """Another mask, or the same ints in another order."""
    return np.asarray(~x if x.dtype == bool else np.roll(x, 1) if x.dtype.kind == "i" else x)


def _misplaced(
    driver: base.AnyDriver, what: str, arrays: Mapping[Any, object], device: object
) -> list[tuple[str | None, str]]:
    found = {name: driver.device_of(x) for name, x in arrays.items() if x is not None}
    return [
        (name if isinstance(name, str) else None, f"{what} on {own}, not on {device}")
        for name, own in found.items()
        if own != device
    ]


def describe_error(error: BaseException) -> str:
    """The error's message, with the user's line that raised it."""
    whole = "".join(traceback.format_exception_only(error)).strip()
    # A framework puts a whole traceback before the error of a kernel, and JAX a note after it.
    text = whole[max(whole.rfind("SpecError: the "), 0) :].partition("\n-----")[0][:1500]
    line = failing_line(error)
    return f"{text} (at {line.quoted()})" if line else text
