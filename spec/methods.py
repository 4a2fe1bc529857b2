"""`@shaped`, and the signature of a method that becomes a method of the native model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.patterns import Pattern, Statics, argument_pattern
from isolayer.spec.tensor import Tensor

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter:
    name: str
    pattern: Pattern | None  # None for an int that is a run-time size
    default: Any = inspect.Parameter.empty
    keyword_only: bool = False

    @property
    def optional(self) -> bool:
        return self.default is None


class Method:
    """Stands in the class for the user's function, and hands each call to the active run."""

    def __init__(self, function: Callable[..., Any], shapes: tuple[str, ...] | None) -> None:
        self.function = function
        self.shapes = shapes
        self.name = function.__name__
        self.__doc__ = function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Any:
        return self if layer is None else functools.partial(self, layer)

    def __call__(self, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        run = active_run(f"{type(layer).__name__}.{self.name}")
        is_overridden = getattr(type(layer), self.name, None) is not self
        if is_overridden or not run.knows(layer):
            return self.function(layer, *args, **kwargs)
        given = self.bind(*args, **kwargs).items()
        # What a method writes into an argument stays in that method, as in the generated code.
        return run.call(
            layer, self, {k: x.handle() if isinstance(x, Tensor) else x for k, x in given}
        )

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature without `self`."""
        whole = inspect.signature(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise SpecError(f"{self.name}({names}) was called wrongly: {error}.") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def invoke(self, layer: Layer, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)
        return self.function(layer, *bound.args, **bound.kwargs)

    def parameters(self, statics: Statics) -> tuple[Parameter, ...]:
        """Without @shaped, each tensor starts as floats of any shape."""
        declared = list(self.signature.parameters.values())
        for parameter in declared:
            _check_parameter(parameter)
        tensors = [parameter.name for parameter in declared if not _is_size(parameter)]
        if self.shapes is None:
            patterns = [Pattern((f"...{name}" if i else "...",)) for i, name in enumerate(tensors)]
        elif len(self.shapes) == len(tensors):
            patterns = [argument_pattern(shape, statics) for shape in self.shapes]
        else:
            raise SpecError(
                f"@shaped has {len(self.shapes)} shapes for the tensors ({', '.join(tensors)}). "
                "Give one for each, and annotate an argument that is a size with `int`."
            )
        by_name = dict(zip(tensors, patterns, strict=True))
        return tuple(
            Parameter(p.name, by_name.get(p.name), p.default, p.kind is p.KEYWORD_ONLY)
            for p in declared
        )


def _is_size(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (int, "int")


def _check_parameter(parameter: inspect.Parameter) -> None:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise SpecError(f"it takes *{parameter.name}. Give each argument a name.")
    if parameter.name == "training":
        raise SpecError("`training` cannot be an argument. Remove it, and read self.training.")
    allowed = int if _is_size(parameter) else type(None)
    if parameter.default is not parameter.empty and type(parameter.default) is not allowed:
        raise SpecError(
            f"the argument {parameter.name}={parameter.default!r} is neither a tensor nor a size "
            "annotated with `int`. Make it a static field."
        )


def shaped(*shapes: str) -> Callable[[_Function], _Function]:
    """Makes a method part of the native model, with one shape string for each tensor argument.

    A static field's name has that size, any other name is a run-time size, and `...` is any
    number of axes. "int[batch time]" and "bool[batch time]" give other dtypes than float.

    >>> class Pick(Layer):
    ...     @shaped("batch n", "int[batch]")
    ...     def pick(self, x, columns):
    ...         return x[ops.arange(x.shape[0]), columns]
    >>> lower(Pick(), "numpy").pick([[1, 2], [3, 4]], [1, 0])
    array([2., 3.])
    """
    if not all(isinstance(shape, str) for shape in shapes):
        raise SpecError('@shaped takes one string for each tensor, as in @shaped("... n_in").')

    def decorate(function: _Function) -> _Function:
        return cast(_Function, Method(function, shapes))

    return decorate
