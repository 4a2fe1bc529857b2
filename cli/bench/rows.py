"""`Row`: one comparison of the plain form with the kernels, and what it found."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from isolayer.cli.bench.timing import median_and_spread
from isolayer.cli.bench.workloads import Workload

PLAIN = "off"


class Settings(NamedTuple):
    file: Path
    dtype: str
    kernels: str
    seconds: float
    compute: str | None = None


class Framework(NamedTuple):
    version: str
    device: str


class Measurement(NamedTuple):
    milliseconds: Sequence[float]  # of a call, in each round
    peak_bytes: int | None


class Row(NamedTuple):
    workload: Workload
    backend: str
    execution: str  # "eager", "compiled" or "usual"; once it has run, "eager" or the compiler
    backward: bool
    measurements: Mapping[str, Measurement] = {}  # by mode of the kernels
    notes: Sequence[str] = ()
    error: str | None = None

    @property
    def speed_up(self) -> float | None:
        medians = [median_and_spread(x.milliseconds)[0] for x in self.measurements.values()]
        return medians[0] / medians[1] if medians[1:] else None
