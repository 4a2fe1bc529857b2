"""`Layer`: a frozen dataclass that checks its fields as it is made."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, dataclass_transform

from isolayer.spec.capacity import DEEPEST_NESTING, too_deep
from isolayer.spec.errors import ConstructorError, Line, SpecError, current_line, located
from isolayer.spec.fields import EDITS, ArrayAttribute, buffer, static, tag_of, trainable
from isolayer.spec.ir.context import active_run, entered
from isolayer.spec.methods import Method
from isolayer.spec.path_aliases import checked_aliases
from isolayer.spec.structure import (
    STRUCTURE,
    describe,
    inspect_layer,
    refuse_class_arrays,
)

_DEPTH = ContextVar("layers_being_made", default=0)


class _LayerType(type):
    def _construct(cls, *args: object, **kwargs: object) -> Layer:
        origin, edits = current_line(), kwargs.pop(EDITS, None)
        token = _DEPTH.set(_DEPTH.get() + 1)
        try:
            if _DEPTH.get() > DEEPEST_NESTING:
                raise too_deep()
            # A layer made inside a method must see its own fields as declared.
            with entered(None):
                layer: Any
                if edits is None:
                    layer = super().__call__(*args, **kwargs)
                else:  # they must be there before `__post_init__` reads a child
                    layer = object.__new__(cls)  # type: ignore[arg-type]
                    vars(layer)[EDITS] = edits
                    layer.__init__(*args, **kwargs)
                structure = vars(layer)[STRUCTURE] = inspect_layer(layer, Layer, origin)
                if aliases := checked_aliases(layer):
                    vars(layer)[STRUCTURE] = dataclasses.replace(structure, path_aliases=aliases)
        except SpecError as error:
            if error.located:
                raise
            raise located(cls.__name__, error, ("at", origin)) from None
        except TypeError:
            _check_arguments(cls, args, kwargs, origin)
            raise
        finally:
            _DEPTH.reset(token)
        return layer

    if not TYPE_CHECKING:  # type checkers should see each dataclass's own constructor
        __call__ = _construct

    @property
    def __signature__(cls) -> inspect.Signature:
        return _signature(cls.__init__)  # type: ignore[misc]


def _check_arguments(
    cls: _LayerType, args: tuple[object, ...], kwargs: dict[str, object], origin: Line | None
) -> None:
    try:
        cls.__signature__.bind(*args, **kwargs)
    except TypeError as error:
        fix = f"Its fields are: {', '.join(cls.__signature__.parameters)}."
        found = ConstructorError(located(cls.__name__, f"{error}. {fix}", ("at", origin)))
        found.located = True
        raise found from None


@functools.lru_cache(256)
def _signature(constructor: Callable[..., None]) -> inspect.Signature:
    signature = inspect.signature(functools.partial(constructor, None))
    return signature.replace(return_annotation=signature.empty)


@dataclass_transform(
    field_specifiers=(trainable, buffer, static), frozen_default=True, eq_default=False
)
class Layer(metaclass=_LayerType):
    """The base class of a spec, as `nn.Module` is of a PyTorch model.

    A subclass is a frozen dataclass: its fields are sizes, arrays and child layers, and its methods
    compute with `ops`. An instance only describes a layer. `lower` makes a model from it.

    >>> class Shift(Layer):
    ...     offset: Trainable = trainable("2", default=[10, 20])
    ...
    ...     def forward(self, x):
    ...         return x + self.offset
    >>> lower(Shift(), "numpy")([1, 2])
    array([11., 22.])
    """

    # The paths of trainables and children that are meant to get no gradient.
    without_gradient: ClassVar[tuple[str, ...]] = ()
    # These two have no value here, which a field of the same name would take for its default.
    # By attribute, a member's name in paths. With "", a list's or dict's entries stand directly
    # under this layer.
    path_names: ClassVar[Mapping[str, str]]
    # By a further path of an array, its own. Both start at this layer.
    path_aliases: ClassVar[Mapping[str, str]]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        try:
            _make_dataclass(cls)
        except SpecError as error:
            raise located(cls.__name__, error, ("at", current_line())) from None
        forward = inspect.getattr_static(cls, "forward", None)
        if inspect.isfunction(forward):
            cls.forward = Method(forward, None)  # type: ignore[attr-defined]
            cls.forward.name = "forward"  # type: ignore[attr-defined]

    @property
    def training(self) -> bool:
        """Whether the model is in training mode. A method may branch on it."""
        return active_run("self.training").mode_of(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = getattr(self, "forward", None)
        if forward is None:
            raise SpecError(f"{type(self).__name__} is called, so it needs a `forward` method.")
        return forward(*args, **kwargs)

    def __repr__(self) -> str:
        return describe(self, children=True)


class _Fields(dict[str, Any]):
    """A class's fields. An edited layer adds its edits, so `dataclasses.replace` keeps them."""

    def __get__(self, layer: Layer | None, owner: type | None = None) -> dict[str, Any]:
        # Not while it is being made, when a `@child` may derive a copy of it.
        is_edited = layer is not None and EDITS in vars(layer) and STRUCTURE in vars(layer)
        return self | _EDITS_FIELD if is_edited else self


_EDITS_FIELD = vars(dataclasses.make_dataclass("Edited", [EDITS]))["__dataclass_fields__"]


def _make_dataclass(cls: type[Layer]) -> None:
    refuse_class_arrays(cls)
    if "training" in inspect.get_annotations(cls):
        raise SpecError("`training` is the model's mode, so it cannot be a field. Rename it.")
    if "__init__" in vars(cls):
        raise SpecError(
            "a layer gets its constructor from its fields. Remove __init__, declare each argument "
            "as a field, and derive other values with properties or @child."
        )
    documented = cls.__doc__
    cls.__doc__ = cls.__name__  # or dataclass would write one from the constructor
    try:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"{error}. Write each field as `name: type = tag(...)`, those with a default last."
        ) from None
    cls.__doc__ = documented
    cls.__dataclass_fields__ = _Fields(vars(cls)["__dataclass_fields__"])  # type: ignore[attr-defined]
    cls.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if tag_of(field):
            setattr(cls, field.name, ArrayAttribute(field.name))


def _refuse_assignment(layer: Layer, name: str, value: object) -> NoReturn:
    field = vars(type(layer))["__dataclass_fields__"].get(name)
    tag = None if field is None else tag_of(field)
    if field is None:
        reason = "a layer has only its declared fields. Use a local variable, a property or @child"
    elif tag is None:
        reason = "it is static. Make a changed copy with dataclasses.replace, or tag it buffer"
    elif tag.role == "trainable":
        reason = "it is trainable, so only the optimiser changes it. Tag it buffer to assign to it"
    else:
        reason = f"it is a buffer. Write self.{name}.assign(value)"
    raise SpecError(f"{type(layer).__name__}.{name} cannot be assigned: {reason}.")
