"""The messages between a check and the worker process that runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.tape import Source
from isolayer.spec.ir.values import Array

EAGER = "eager"


class SGD:
    """The optimiser of an experiment that trains."""

    rate, momentum, weight_decay, steps = 0.0625, 0.875, 0.5, 3


@dataclass(frozen=True)
class Experiment:
    """A request to a worker: one forward and backward pass, and what to do around it."""

    case: Case
    upstream: Sequence[Array | None]
    execution: str  # EAGER, or the name of a compiler
    kernels: str
    precision: str = "float32"
    moves: bool = False
    warms_up: bool = False  # a call with other values comes first, for a compiler to remember
    rewires: bool = False  # or one with other masks and int buffers, for an index to go stale
    trains: bool = False
    restores: bool = False  # the values reach the model through the framework's own checkpoint
    loads: Path | None = None  # or from this file
    saves: Path | None = None  # in place of the call
    records: bool = False  # every array that the framework computes on the way


@dataclass
class Observation:
    """A worker's reply, by the spec's paths and in its layout. It stops short at an error."""

    before: dict[str, Array] = field(default_factory=dict)
    trainables: set[str] = field(default_factory=set)
    extra_trainables: Sequence[str] = ()  # by the model's own names, which may be the spec's too
    outputs: list[Array] = field(default_factory=list)
    output_paths: Sequence[str] = ()  # in the containers that the spec returns
    gradients: dict[Source, Array] = field(default_factory=dict)
    overwritten: Sequence[str] = ()  # arguments
    tracked: Sequence[str] = ()  # fields that require a gradient after the call
    after_call: dict[str, Array] = field(default_factory=dict)
    trained: dict[str, Array] = field(default_factory=dict)
    device: str | None = None
    misplaced: list[tuple[str | None, str]] = field(default_factory=list)
    intermediates: list[Array] = field(default_factory=list)
    error: str | None = None
    has_crashed: bool = False
    has_broken_kernel: bool = False  # which is the error
    refusal: str | None = None  # why the experiment cannot be made here
    is_machine_unfit: bool = False  # for GPU kernels, which is the refusal


class FrameworkInfo(NamedTuple):
    """A worker's framework, devices and compilers. Those after `version` are its driver's."""

    version: str
    gpus: list[str]
    baseline: str
    compilers: tuple[str, ...]
    deep_compilers: tuple[str, ...]
    domains: dict[str, tuple[int, float]] | None = None  # if the job's port is an import's original


class UnavailableError(Exception):
    """The backend cannot go on with this job."""


class Observer(Protocol):
    """What a check needs of a worker process."""

    def open(self) -> FrameworkInfo: ...

    def observe(self, experiment: Experiment) -> Observation: ...
