"""`Setup`: what a generated constructor asks for its arrays and its children."""

from __future__ import annotations

import copy
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from numbers import Integral
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from isolayer.spec.errors import Line, SpecError
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.values import Array, Pairs, join, renamed

KERNEL_MODES = ("auto", "off", "require", "interpret")
COMPUTE_DTYPES = ("bfloat16", "float16")
RANDOM_MODES = ("native", "portable")
BLANK_REQUEST = "isolayer.blank"
_T = TypeVar("_T")


class Given(enum.Enum):
    GIVEN = "the array that the spec was given"


GIVEN = Given.GIVEN
Layers: TypeAlias = Any  # a list or dict of them


class Supplies(NamedTuple):
    """What a spec gives a model that has no files on disk, by path."""

    arrays: Mapping[str, Array]
    origins: Mapping[str, Line | None]  # the line that made each layer
    spec: object = None


_SUPPLIED: ContextVar[Supplies | None] = ContextVar("supplies", default=None)


@contextmanager
def supplying(supplies: Supplies) -> Iterator[None]:
    token = _SUPPLIED.set(supplies)
    try:
        yield
    finally:
        _SUPPLIED.reset(token)


def supplied_spec() -> Any:
    """The spec of the model that `lower` is making, if it is making one."""
    return getattr(_SUPPLIED.get(), "spec", None)


class Start(NamedTuple):
    """A field's initial values, which are drawn only when they are asked for."""

    name: str
    initial: Initializer | Array
    seed: int
    path: str
    shape: tuple[int, ...]
    is_held: bool = False  # by a blank model, whose checkpoint lacks the field

    def values(self) -> Array:
        if isinstance(self.initial, np.ndarray):
            return self.initial
        return self.initial.draw(self.seed, self.path, self.shape)


class Slot(NamedTuple):
    """What one array of a module is for."""

    role: Literal["trainable", "buffer", "constant", "stream"]
    dtype: str  # a spec's dtype, so "float" follows the model
    mask: str | None = None
    saved: bool = True  # false only for a buffer that is declared so
    is_frozen: bool = False  # a buffer that `freeze` has fixed
    adapter_scale: float | None = None

    @property
    def is_field(self) -> bool:
        return self.role in ("trainable", "buffer")

    @property
    def is_weight(self) -> bool:
        return self.role == "trainable" or (self.is_frozen and dtypes.is_float(self.dtype))

    @property
    def follows_casts(self) -> bool:
        return self.dtype in (dtypes.FLOAT, dtypes.WIDE)


class Container(NamedTuple):
    """A list or dict of children, as the code knows it."""

    path: str
    size: int
    inlined: tuple[int | str, ...]  # the keys of its functions, for which it holds None


@dataclass(eq=False)
class Outline:
    """A layer's place in the model as that was made, from which Keras's name for it follows."""

    parent: Self | None = None
    children: list[Self | None] = field(default_factory=list)  # None for a shared one
    spec: str = ""
    cls: str = ""
    arguments: str = ""  # its statics, and how its fields started
    keras_numbers: str = ""  # a generated file's own, where they do not follow from the model


def _blank_request(root: Outline) -> list[Outline] | None:
    """`load`'s request, if this is the first model made by a function that it is calling.

    The request is found by its name, which a standalone file shares with isolayer.
    """
    for variable, roots in copy_context().items():
        if variable.name == BLANK_REQUEST and not roots:
            roots.append(root)
            return roots
    return None


@dataclass
class Manifest:
    """A module's options, and the names of its arrays and children. `Setup` fills it in."""

    backend: str
    dtype: str
    kernels: str
    random: str
    # Not compared, so that like modules from different places are like pytrees.
    path: str = field(default="", compare=False)
    origin: Line | None = field(default=None, compare=False)
    slots: dict[str, Slot] = field(default_factory=dict)
    children: list[str] = field(default_factory=list)
    shares_layers: bool = False
    statics: tuple[tuple[str, object], ...] = ()  # those that its constructor was given
    # Each constant before it was rounded, and the stream's last known position. Not compared,
    # because on JAX those are leaves, in which like pytrees may differ.
    originals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    containers: tuple[Container, ...] = field(default=(), compare=False, repr=False)
    outline: Outline | None = field(default=None, compare=False, repr=False)
    # Children that the code calls with no `training=`, where a framework passes that.
    modeless: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # Of each buffer that is not saved, and of each other field for as long as it is blank.
    starts: tuple[Start, ...] = field(default=(), compare=False, repr=False)
    compute: str | None = None  # the dtype that its code has for products, if not the model's
    # Slots and children go by their attributes. `path_in` gives their paths.
    path_names: Pairs = ()
    path_aliases: Pairs = ()

    def __hash__(self) -> int:
        return hash((self.dtype, self.kernels, len(self.slots), len(self.children)))


def names_in(manifest: Manifest | None) -> Pairs:
    """A standalone file has its own `Manifest`, which may be older than path names."""
    return getattr(manifest, "path_names", ())


def path_in(manifest: Manifest, member: str) -> str:
    """The path from a module to an array or a child."""
    names = names_in(manifest)
    return renamed(names, member) if names else member


class Model(Protocol):
    """A module that isolayer made, on any backend: a whole model, or one of its layers."""

    _manifest: Manifest


class RandomLayer(Model, Protocol[_T]):
    """A layer that draws. Its stream is None where the framework's own generator does."""

    _stream: _T


class Static(Generic[_T]):
    """A static field that differs between the layers of one generated class.

    Its value is in the manifest, where JAX takes it for part of the structure and not for a leaf.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> _T:
        return self if module is None else dict(module._manifest.statics)[self._name]  # type: ignore[return-value]


class BaseSetup(ABC):
    """The model's options, at one place in its tree. Each backend's `Setup` derives from this."""

    backend: ClassVar[str]
    has_generator: ClassVar[bool] = False  # a global one, for random="native"

    def __init__(
        self,
        seed: int,
        dtype: object,
        kernels: str,
        random: str,
        given: Mapping[str, Array] | None = None,
        compute: str | None = None,
    ) -> None:
        if not isinstance(seed, Integral) or isinstance(seed, bool):
            raise SpecError(f"seed={seed!r} is not a whole number. Give an int, such as seed=0.")
        self.manifest: Manifest = Manifest(
            self.backend,
            float_name(dtype),
            one_of("kernels", kernels, KERNEL_MODES),
            one_of("random", random, RANDOM_MODES),
            compute=compute,
        )
        self._outline: Outline = Outline()
        self.manifest.outline = self._outline
        self._seed: int = int(seed)
        self._supplies: Supplies = _SUPPLIED.get() or Supplies({}, {})
        self._given: Mapping[str, Array] = given or self._supplies.arrays
        self._modules: dict[str, Any] = {}
        self._lineage: list[Manifest] = [self.manifest]
        self._flags: dict[str, Array] = {}
        self._request: list[Outline] | None = _blank_request(self._outline)

    @abstractmethod
    def convert(self, array: Array, dtype: str) -> Any:
        """The framework's own copy of an array, as "bool", "int" or a named float."""

    def blank(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Zeros, for `load` to overwrite. A backend gives ones that take no memory, if it can."""
        return self.convert(np.zeros(shape, bool), dtype)

    def adopt(self, module: object, statics: Iterable[tuple[str, object]] = ()) -> Manifest:
        self.manifest.statics = tuple(statics)
        cls, outline = module.__class__, self._outline
        self.manifest.path_names = tuple(getattr(cls, "__path_names__", {}).items())
        self.manifest.path_aliases = tuple(getattr(cls, "__path_aliases__", {}).items())
        outline.spec, outline.cls = getattr(cls, "_spec", cls.__name__), cls.__name__
        outline.arguments = repr(self.manifest.statics)
        outline.keras_numbers = getattr(cls, "_keras_numbers", "")
        self._modules[self.manifest.path] = module
        self.manifest.origin = self._supplies.origins.get(self.manifest.path)
        return self.manifest

    def at(self, path: str) -> Self:
        """The setup of the child at this path."""
        parent, child = self.manifest, copy.copy(self)
        parent.children.append(path)
        child.manifest = Manifest(
            parent.backend, parent.dtype, parent.kernels, parent.random, self._path_to(path)
        )
        child.manifest.compute = parent.compute
        child.manifest.outline = child._outline = Outline(self._outline)
        self._outline.children.append(child._outline)
        child._lineage = [*self._lineage, child.manifest]
        child._flags = {}
        return child

    def shared(self, path: str, first: str) -> Any:
        """The child at this path, which was already made at `first`, counted from the root."""
        self.manifest.children.append(path)
        self._outline.children.append(None)
        for manifest in self._lineage:
            manifest.shares_layers = True
        return self._modules[first]

    def trainable(
        self,
        name: str,
        shape: tuple[int, ...],
        initial: Initializer | Given,
        dtype: object = float,
        mask: str | None = None,
    ) -> Any:
        return self._field(name, shape, initial, Slot("trainable", dtypes.parse(dtype), mask))

    def buffer(
        self,
        name: str,
        shape: tuple[int, ...],
        initial: Initializer | Given,
        dtype: object = float,
        saved: bool = True,
        mask: str | None = None,
        frozen: bool = False,
        adapter_scale: float | None = None,
    ) -> Any:
        slot = Slot("buffer", dtypes.parse(dtype), mask, saved, frozen, adapter_scale)
        return self._field(name, shape, initial, slot)

    def constant(self, name: str, values: Any, dtype: object = float) -> Any:
        """An array that a method uses. It moves with the model, but is part of the code."""
        array = self._read_given(name) if values is GIVEN else np.asarray(values)
        self.manifest.originals[name] = array
        return self._add(name, array, Slot("constant", dtypes.parse(dtype)))

    def stream(self) -> Any:
        """The position of a layer that draws random numbers, or None if it needs none."""
        if self.has_generator and self.manifest.random == "native":
            return None
        self.manifest.slots[streams.STREAM] = Slot("stream", dtypes.INT)
        position = streams.first_position(self._seed, self.manifest.path)
        self.manifest.originals[streams.STREAM] = position
        return self.convert_position(position)

    def convert_position(self, position: Array) -> Any:
        return self.convert(position, dtypes.INT)

    def _field(
        self, name: str, shape: tuple[int, ...], initial: Initializer | Given, slot: Slot
    ) -> Any:
        self._outline.arguments += repr(initial)
        source = self._read_given(name) if isinstance(initial, Given) else initial
        start = Start(name, source, self._seed, self._path_to(name), shape)
        if not slot.saved:
            self.manifest.starts += (start,)
        elif self._request is not None:
            given = getattr(self._request, "given", None)  # an older isolayer does not say
            start = start._replace(is_held=given is not None and start.path not in given)
            self.manifest.starts += (start,)
            if start.is_held:  # among zeros, `load` could not see that zeros had been written
                return self._add(name, start.values(), slot)
            self.manifest.slots[name] = slot
            return self.blank(shape, dtypes.held_as(slot.dtype, self.manifest.dtype))
        array = start.values()
        if slot.mask:
            array = np.where(self._flags[slot.mask], array, np.zeros((), array.dtype))
        if slot.dtype == dtypes.BOOL:
            self._flags[name] = array
        return self._add(name, array, slot)

    def _path_to(self, member: str) -> str:
        return join(self.manifest.path, path_in(self.manifest, member))

    def _read_given(self, name: str) -> Array:
        path = self._path_to(name)
        if path not in self._given:
            raise SpecError(
                f"{path} starts from an array that the spec was given, which this class does not "
                "hold. Make another model with lower(spec, ...), or copy one."
            )
        return self._given[path]

    def _add(self, name: str, array: Array, slot: Slot) -> Any:
        self.manifest.slots[name] = slot
        return self.convert(array, dtypes.held_as(slot.dtype, self.manifest.dtype))


def rounded(array: Array, dtype: str) -> Array:
    """A new array in a named dtype. NumPy rounds it, so every backend gets the same bits."""
    return np.array(array, dtypes.as_numpy_dtype(dtype), order="C")


def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The system backs them only once they are written. Aligned, so a framework needs no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def dtype_name(dtype: object) -> str:
    """The name of NumPy's or any framework's dtype."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return name.removeprefix("torch.")


def float_name(dtype: object) -> str:
    """The name of a dtype that a model can have."""
    return one_of("dtype", dtype_name(dtype), dtypes.NAMED_FLOATS)


def compute_name(dtype: object) -> str | None:
    """The name of a dtype that products can run in, or None for the model's own."""
    if dtype is not None and dtype_name(dtype) not in COMPUTE_DTYPES:
        raise SpecError(
            f"compute={dtype_name(dtype)!r} is no 16-bit float. Use {' or '.join(COMPUTE_DTYPES)}, "
            "or leave it out to run products in the model's own dtype."
        )
    return None if dtype is None else dtype_name(dtype)


def one_of(option: str, value: object, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise SpecError(f"{option}={value!r} is unknown. Use one of: {', '.join(choices)}.")
    return value


class LoopPosition:
    """Stands for a layer in a draw inside a branch or a loop: a stream that does not move on."""

    _manifest = SimpleNamespace(random="portable")

    def __init__(self, position: Any) -> None:
        self._stream = position
