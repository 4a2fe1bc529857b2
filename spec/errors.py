"""Errors that a user can cause, and the line of the user's code that each one points at."""

import linecache
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

FRAMEWORKS = ("numpy", "torch", "jax", "jaxlib", "tensorflow", "keras")
_OUR_PARTS = ("spec", "backends", "conformance", "cli", "kernels.machinery")
_MACHINERY = (*(f"isolayer.{part}" for part in _OUR_PARTS), "triton.", "numba.")
INSTEAD_OF_A_LOOP = (
    "In place of `out[i] = d[idx[i]]` for each i, write `out = ops.take(d, idx, axis=0)`; for "
    "`d[i, idx[i]]` use ops.take_along_axis, and for a true recurrence ops.scan."
)
UNBOUNDED_GRADIENT = (
    "a gradient has reached an ops.while_loop that has no max_steps. Give it that bound, or put "
    "ops.stop_gradient around its results."
)


class SpecError(Exception):
    """A layer is declared or called wrongly. The message names the cause and the fix.

    >>> layers.Dense(2, 2, bias=[1, 2, 3])
    Traceback (most recent call last):
    isolayer.spec.SpecError: Dense: field 'bias': it should have shape [2], but was given...
    """

    __module__ = "isolayer.spec"
    located = False


class NotConcreteError(SpecError, TypeError):
    """Python asked for a value that exists only at run time.

    It is a TypeError because `*shape` probes `len(shape)` and forgives only that.
    """


class UnmetError(SpecError):
    """An `ops.require` is false while a method is traced."""


class GradientWarning(UserWarning):
    """No output depends differentiably on a trainable, so no optimiser could train it.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = lower(layers.Dense(2, 2, activation=ops.round), "numpy")
    >>> caught[0].category.__name__
    'GradientWarning'
    """

    __module__ = "isolayer.spec"


class MethodWarning(UserWarning):
    """A line of a method most likely does not do what it would in plain Python and NumPy.

    >>> import warnings
    >>> def clear_first(x):
    ...     flat = ops.reshape(x, -1)
    ...     flat[0] = 0  # tensors have no views, so this does not change x
    ...     return x
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = lower(layers.Sequential([clear_first]), "numpy")
    >>> caught[0].category.__name__
    'MethodWarning'
    """

    __module__ = "isolayer.spec"


class ModelWarning(UserWarning):
    """Something done to a live model most likely does not have the effect that was meant.

    >>> import warnings
    >>> from isolayer.backends import ModelWarning
    >>> model = lower(layers.Dense(2, 2), "numpy")
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = load(model, {"bias": np.int8([1, 2])}, strict=False)  # quantised, with no scale
    >>> caught[0].category is ModelWarning
    True
    """

    __module__ = "isolayer.backends"


class ConstructorError(SpecError, TypeError):
    """A layer's constructor got too many arguments, too few, or an unknown one."""


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def __getstate__(self) -> dict[str, object]:
        """A pickle keeps the file's name alone, in a folder that no machine has to quote from."""
        return {"file": f"<pickled>/{Path(self.file).name}", "number": self.number}

    def __deepcopy__(self, memo: object) -> "Line":
        return self

    def quoted(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self}: {source}" if source else str(self)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs a spec's code. The catalogue counts as such."""
    package = package_of(frame)
    if package in FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    return not str(frame.f_globals.get("__name__")).startswith(_MACHINERY)


def line_of(frame: FrameType) -> Line | None:
    """The line that a frame is at, if it runs a spec's code."""
    return Line(frame.f_code.co_filename, frame.f_lineno) if is_users(frame) else None


def current_line() -> Line | None:
    """The innermost line of a spec's code that is running now."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if is_users(frame):
            return Line(frame.f_code.co_filename, number)
        if str(frame.f_globals.get("__name__")).startswith("isolayer.cli"):
            break  # beyond it lies only the command's own script
    return None


def failing_line(error: BaseException) -> Line | None:
    """The innermost line of a spec's code that `error` passed through: the user's own, if any."""
    frames = [(frame, n) for frame, n in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    frames.sort(key=lambda entry: package_of(entry[0]) != "isolayer")
    return Line(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None


def warn_at(line: Line, subject: str, problem: str) -> None:
    warnings.warn_explicit(f"{subject}: {problem}", MethodWarning, line.file, line.number)


def warn_of_model(message: str) -> None:
    """At the user's line, however many of our frames and the framework's lie between."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, frame in enumerate(frames, 1) if is_users(frame)), 1)
    warnings.warn(message, ModelWarning, stacklevel=level)


def located(subject: str, problem: object, *places: tuple[str, Line | None]) -> SpecError:
    """An error about `subject`, followed by the labelled lines that it concerns."""
    lines = [f"  {label} {line.quoted()}" for label, line in places if line]
    error = SpecError("\n".join([f"{subject}: {problem}", *lines]))
    error.located = True
    return error
