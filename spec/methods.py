"""`@shaped`, and the signature of a method that becomes a method of the native model."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run, entered
from isolayer.spec.ir.entries import is_sortable
from isolayer.spec.ir.nests import Nest, flatten
from isolayer.spec.ir.patterns import Pattern, Statics, argument_pattern
from isolayer.spec.ir.values import join
from isolayer.spec.tensor import Tensor

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LEAF = Nest()

# Strings in tuples, lists and dicts, or a function of the layer that gives those.
Declared: TypeAlias = str | tuple[Any, ...] | list[Any] | dict[Any, Any] | Callable[[Any], Any]


@dataclass(frozen=True)
class Parameter:
    """One tensor, size, flag or float that a method takes."""

    name: str  # in a nest, its path: `state.0`
    pattern: Pattern | None  # None for a flag, and for an int that is a run-time size
    default: Any = inspect.Parameter.empty
    keyword_only: bool = False
    is_plain: bool = False  # a Python `bool` or `float`
    nest: Nest = _LEAF  # of the whole argument

    @property
    def argument(self) -> str:
        return self.name.partition(".")[0]

    @property
    def optional(self) -> bool:
        return self.default is None

    @property
    def is_flag(self) -> bool:
        return self.is_plain and self.pattern is None

    @property
    def is_size(self) -> bool:
        return not self.is_plain and self.pattern is None

    @property
    def is_number(self) -> bool:
        return self.is_plain and self.pattern is not None


class Method:
    """Stands in the class for the user's function, and hands each call to the active run."""

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: tuple[Declared, ...] | None,
        when: str | None = None,
    ) -> None:
        self.function = function
        self.shapes = shapes
        self.when = when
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

    def parameters(self, layer: Layer, statics: Statics) -> tuple[Parameter, ...]:
        """Without @shaped, each tensor starts as floats of any shape."""
        kinds, texts = self._kinds, self.shape_strings(layer)
        found: list[Parameter] = []
        for name, declared in self.signature.parameters.items():
            kind, default = kinds[name], _checked_default(declared, kinds[name])
            whole = Parameter(name, None, default, declared.kind is declared.KEYWORD_ONLY)
            if kind:
                pattern = Pattern(()) if kind is float else None
                found.append(replace(whole, pattern=pattern, is_plain=kind is not int))
            elif self.shapes is None:
                is_first = not any(p.pattern and not p.is_plain for p in found)
                found.append(
                    replace(whole, pattern=Pattern(("..." if is_first else f"...{name}",)))
                )
            else:
                nest, leaves = texts[name]
                found += [
                    replace(whole, name=path, pattern=argument_pattern(text, statics), nest=nest)
                    for path, text in leaves.items()
                ]
        return tuple(found)

    @functools.cached_property
    def _kinds(self) -> dict[str, type | None]:
        """Each argument's `plain_kind`. One that has a shape string is a tensor in any case."""
        declared = self.signature.parameters
        kinds = {name: plain_kind(parameter) for name, parameter in declared.items()}
        sizes = {name for name, p in declared.items() if p.annotation in (int, "int")}
        others = [p for name, p in declared.items() if name not in sizes]
        has_all_shapes = self.shapes is not None and len(self.shapes) == len(others)
        if has_all_shapes and all(p.default is None or p.default is p.empty for p in others):
            return {name: int if name in sizes else None for name in declared}
        return kinds

    def shape_strings(self, layer: Layer) -> dict[str, tuple[Nest, dict[str, str]]]:
        """For each argument that @shaped declares, its containers, and their strings by path."""
        for parameter in self.signature.parameters.values():
            _check_parameter(parameter)
        if self.shapes is None:
            return {}
        tensors = [name for name, kind in self._kinds.items() if kind is None]
        if len(self.shapes) != len(tensors):
            for name in tensors:
                _checked_default(self.signature.parameters[name], None)
            raise SpecError(
                f"@shaped has {len(self.shapes)} shapes for the tensors ({', '.join(tensors)}). "
                "Give one for each, and annotate the other arguments with `int`, `float` or `bool`."
            )
        with entered(None):
            shapes = [each(layer) if callable(each) else each for each in self.shapes]
        return {name: _by_path(name, each) for name, each in zip(tensors, shapes, strict=True)}


def _by_path(name: str, declared: object) -> tuple[Nest, dict[str, str]]:
    texts, nest = flatten(declared)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise SpecError(
            f"@shaped declares {name} as {declared!r}. Give one string for each tensor, in the "
            'containers that the argument has, as in ("batch n", {"ids": "int[batch]"}).'
        )
    leaves = dict(zip((join(name, path) for path in nest.paths()), texts, strict=True))
    if len(leaves) < len(texts) or not all(is_sortable(each.keys) for each in nest.containers()):
        raise SpecError(
            f"@shaped declares {name} as {declared!r}. Give each dict only strings or only ints "
            "as keys, which tell its tensors apart when joined with dots."
        )
    return nest, leaves


def plain_kind(parameter: inspect.Parameter) -> type | None:
    """`int`, `float` or `bool`, by an argument's annotation or default; or None for tensors."""
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = {*re.findall(r"\w+", text)} - {"None", "Optional", "Union", "typing"}
    for kind in (int, float, bool):
        if words == {kind.__name__}:
            return kind
    return type(parameter.default) if type(parameter.default) in (float, bool) else None


def _check_parameter(parameter: inspect.Parameter) -> None:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise SpecError(f"it takes *{parameter.name}. Give each argument a name.")
    if parameter.name == "training":
        raise SpecError("`training` cannot be an argument. Remove it, and read self.training.")


def _checked_default(parameter: inspect.Parameter, kind: type | None) -> Any:
    default = parameter.default
    if kind is float and isinstance(default, int | float) and not isinstance(default, bool):
        return float(default)
    if (
        default is parameter.empty
        or type(default) is kind
        or (default is None and kind is not bool)
    ):
        return default
    subject = f"the argument {parameter.name}={default!r}"
    if kind is bool:
        raise SpecError(f"{subject} is a flag. Give it the default True or False.")
    if kind:
        raise SpecError(f"{subject} is annotated `{kind.__name__}`. Give it such a default.")
    raise SpecError(
        f"{subject} is neither a tensor nor annotated with `int`, `float` or `bool`. Annotate it, "
        "or make it a static field."
    )


def shaped(*shapes: Declared, when: str | None = None) -> Callable[[_Function], _Function]:
    """Makes a method part of the native model, with one shape string for each tensor argument.

    A static field's name has that size, any other name is a run-time size, and `...` is any
    number of axes. "int[batch time]" and "bool[batch time]" give other dtypes than float. An
    argument that is a tuple, list or dict of tensors has the same containers of strings, or a
    function of the layer that gives them. One annotated `int`, `float` or `bool` has none.
    With `when`, the name of a static, the model has the method only if that static is true.

    >>> class Pick(Layer):
    ...     @shaped({"rows": "batch n", "columns": "int[batch]"})
    ...     def pick(self, table, scale: float = 1.0):
    ...         rows, columns = table["rows"], table["columns"]
    ...         return scale * rows[ops.arange(rows.shape[0]), columns]
    >>> lower(Pick(), "numpy").pick({"rows": [[1, 2], [3, 4]], "columns": [1, 0]}, scale=2)
    array([4., 6.])
    """
    is_bare = len(shapes) == 1 and inspect.isfunction(shapes[0]) and _is_a_method(shapes[0])
    if is_bare or not all(callable(x) or isinstance(x, str | tuple | list | dict) for x in shapes):
        raise SpecError('@shaped takes one string for each tensor, as in @shaped("... n_in").')

    def decorate(function: _Function) -> _Function:
        return cast(_Function, Method(function, shapes, when))

    return decorate


def _is_a_method(function: Callable[..., Any]) -> bool:
    """As opposed to a function of the layer alone, which gives shapes."""
    return len(inspect.signature(function).parameters) != 1
