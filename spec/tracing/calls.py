"""What passes into and out of a method of a spec: the checks on both, and implied signatures."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from isolayer.spec import ops
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import (
    described,
    group_position,
    is_group,
    is_sortable,
    with_axes_of_1,
)
from isolayer.spec.ir.nests import Nest, flatten
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.ir.shapes import Dims, TensorType, demand, expose, group_index, same_shape, show
from isolayer.spec.ir.signatures import flattened, has_only_tensors, in_checking_order, nested
from isolayer.spec.ir.sizes import Axes, Size
from isolayer.spec.ir.values import join
from isolayer.spec.methods import Method, Parameter, plain_kind
from isolayer.spec.ops.nn.attention import spread
from isolayer.spec.ops.record import as_tensor
from isolayer.spec.tensor import Tensor


class NeedsInliningError(SpecError):
    """A method without @shaped can only be written out in its caller."""


def checked_arguments(parameters: Sequence[Parameter], leaves: Mapping[str, Any]) -> dict[str, Any]:
    """By path, those that are not None: tensors of the declared dtypes, sizes, flags and floats."""
    passed: dict[str, Any] = {}
    names: dict[str, Any] = {}
    for parameter in in_checking_order(parameters):
        name, given = parameter.name, leaves[parameter.name]
        if given is not None or not parameter.optional:
            passed[name] = _checked(parameter, given, names)
    return {p.name: passed[p.name] for p in parameters if p.name in passed}


def _checked(parameter: Parameter, given: Any, names: dict[str, Any]) -> Any:
    name, pattern = parameter.name, parameter.pattern
    if parameter.is_flag:
        if not isinstance(given, bool | np.bool_):
            raise SpecError(
                f"{name} is a flag, but was given {described(given)}. Pass True, False or an "
                "argument that is annotated `bool`."
            )
        return bool(given)
    if pattern is None:
        if not isinstance(given, int | Size):
            raise SpecError(f"{name} is a size, but was given {given!r}. Pass an int.")
        return given
    if parameter.is_number and type(given) in (int, float):
        return float(given)
    leaves, nest = flatten(given)
    if not nest.is_leaf and (not leaves or any(isinstance(x, Tensor) for x in leaves)):
        raise SpecError(
            f"{name} is {described(given)}, but should be one tensor, {pattern}. Pass that, or "
            "declare the same containers in @shaped."
        )
    tensor = as_tensor(given)
    kind = dtypes.FLOAT if dtypes.is_float(tensor.dtype) else tensor.dtype
    if pattern.dtype != kind and not (parameter.is_number and kind == dtypes.INT):
        raise SpecError(
            f"{name} has dtype {tensor.dtype}, but should have dtype {pattern.dtype}. "
            "Convert it with ops.astype."
        )
    if problem := pattern.misfit(name, tensor.type.shape, names):
        raise SpecError(problem)
    return ops.astype(tensor, pattern.dtype)


def as_seen(parameters: Sequence[Parameter], passed: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a method's own code gets, for checked ones, as it runs or is inlined."""
    leaves = {p.name: passed.get(p.name) for p in parameters}
    names: dict[str, Any] = {}
    for parameter in in_checking_order(parameters):
        name, pattern, given = parameter.name, parameter.pattern, leaves[parameter.name]
        if pattern is None or given is None:
            continue
        leaves[name] = tensor = as_tensor(given)
        if pattern.broadcasts:
            leaves[name] = _broadcast(name, tensor, pattern, names)
        elif any(p.pattern and p.pattern.broadcasts for p in parameters):
            _note_sizes(tensor.type.shape, pattern, names)
    return nested(parameters, leaves)


def _note_sizes(shape: Dims, pattern: Pattern, names: dict[str, Any]) -> None:
    entries, at = pattern.entries, group_position(pattern.entries)
    front, back = (len(entries), 0) if at is None else (at, len(entries) - at - 1)
    shape = expose(shape, front, back)
    end = len(shape) - back
    sizes = shape if at is None else (*shape[:front], shape[front:end], *shape[end:])
    for entry, size in zip(entries, sizes, strict=False):
        names.setdefault(str(entry), size)


def _broadcast(name: str, x: Tensor, pattern: Pattern, names: dict[str, Any]) -> Tensor:
    wanted: list[Any] = []
    for entry in pattern.entries:
        wanted += names[str(entry)] if is_group(entry) else [names.get(str(entry), entry)]
    is_known = not any(isinstance(size, str) for size in wanted)  # an absent argument may name one
    if is_known and same_shape(x.type.shape, tuple(wanted)):
        return x
    if group_index((*x.type.shape, *wanted)) is not None:
        raise SpecError(
            f"{name} has shape {show(x.shape)}, and here `...` hides how that should broadcast. "
            "Name the axes in @shaped."
        )
    own = with_axes_of_1(x.type.shape, len(wanted), pattern.optional_axis)
    for axis, size in enumerate(own):
        if isinstance(wanted[axis], str):
            wanted[axis] = names.setdefault(wanted[axis], size)
        message = f"{name} has shape {show(x.shape)}. Make each size 1, or as in {pattern}."
        demand((size - 1) * (size - wanted[axis]) == 0, message)
    x = ops.reshape(x, own)
    is_real = all(isinstance(size, int) for size in (*own, *wanted))
    return ops.broadcast_to(x, wanted) if is_real else spread(x, tuple(wanted))


def as_traced(parameters: Sequence[Parameter], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a method's own code gets, for a graph's inputs and its flags."""
    leaves = dict(inputs)
    names: dict[str, Any] = {}
    for parameter in in_checking_order(parameters):
        name, pattern, given = parameter.name, parameter.pattern, leaves[parameter.name]
        if pattern is None or given is None:
            continue
        if not parameter.nest.is_leaf:
            given.value.name = None  # so that it takes the name that the method unpacks it to
        pattern.shape(name, names)
        if pattern.broadcasts:
            leaves[name] = spread(given, pattern.broadcast_shape(name, names))
    return nested(parameters, leaves)


def without_changes(
    invoke: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], lends_tensors: bool
) -> Any:
    """Refuses a change to an argument's containers, which its caller would never see.

    With `lends_tensors`, a write into a tensor in them counts too.
    """

    def contents(value: Any) -> tuple[Nest, list[object]]:
        leaves, nest = flatten(value)
        is_lent = lends_tensors and not nest.is_leaf
        return nest, [x.key if is_lent and isinstance(x, Tensor) else x for x in leaves]

    before = {name: contents(given) for name, given in arguments.items()}
    result = invoke(arguments)
    for name, (nest, leaves) in before.items():
        nest_now, leaves_now = contents(arguments[name])
        if nest_now != nest or not all(map(operator.is_, leaves, leaves_now)):
            raise SpecError(
                f"it changes what its argument {name} holds, which its caller would not see. "
                "Change a copy, as dict(...) or list(...) makes, and return that."
            )
    return result


def flat_results(result: Any) -> tuple[list[Tensor], Nest]:
    leaves, nest = flatten(result)
    if not leaves:
        raise SpecError(
            f"it returns {result!r}. Return a tensor, or tuples, lists and dicts that hold some."
        )
    for keys in (each.keys for each in nest.containers() if not is_sortable(each.keys)):
        raise SpecError(f"it returns a dict with the keys {keys}. Use only strings, or only ints.")
    for path, leaf in zip(nest.paths(), leaves, strict=True):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, Size):
            raise SpecError(
                f"its result{f' {path}' * bool(path)} is the dataclass {type(leaf).__name__}. "
                "Make that a NamedTuple, or return a dict."
            )
    return [*map(as_tensor, leaves)], nest


def implied_parameters(
    method: Method, arguments: Mapping[str, Any], passes_flags: bool
) -> tuple[Parameter, ...] | None:
    """The signature of a call of a method without @shaped, or None if it has to be inlined.

    Last arguments that have their defaults are left out; beside a flag or a nest, all of those.
    """
    declared = method.signature.parameters
    flags = {
        name
        for name, given in arguments.items()
        if passes_flags and isinstance(given, bool) and plain_kind(declared[name]) is bool
    }
    given = [k for k, x in arguments.items() if k in flags or x is not declared[k].default]
    last = [*arguments].index(given[-1]) if given else -1
    nests = {name: flatten(arguments[name], _is_opaque) for name in given}
    if len(given) <= last and not flags and all(nest.is_leaf for _, nest in nests.values()):
        return None
    parameters: list[Parameter] = []
    names: dict[Any, str] = {}
    for at, (name, (leaves, nest)) in enumerate(nests.items()):
        if declared[name].kind in (declared[name].VAR_POSITIONAL, declared[name].VAR_KEYWORD):
            return None
        by_name = at < [*arguments].index(name)
        if name in flags:
            parameters.append(Parameter(name, None, keyword_only=by_name, is_plain=True))
            continue
        if not (leaves and all(map(_can_be_passed, leaves))):
            return None
        for path, leaf in zip(nest.paths(), leaves, strict=True):
            pattern = _pattern_of(leaf.type, names)
            parameters.append(Parameter(join(name, path), pattern, keyword_only=by_name, nest=nest))
    is_distinct = len({parameter.name for parameter in parameters}) == len(parameters)
    return tuple(parameters) if parameters and is_distinct else None


def _is_opaque(value: object) -> bool:
    """A container that would not be made again as it is."""
    return isinstance(value, Mapping) and not (type(value) is dict and is_sortable(value))


def _can_be_passed(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (dtypes.FLOAT, dtypes.INT, dtypes.BOOL)


def _pattern_of(type: TensorType, names: dict[Any, str]) -> Pattern:
    def entry(size: Any) -> int | str:
        if isinstance(size, int):
            return size
        is_axes = isinstance(size, Axes)
        count = sum(name.startswith("...") == is_axes for name in names.values())
        name = f"...{count or ''}" if is_axes else f"size_{count}"
        return names.setdefault(size if is_axes else size.terms, name)

    return Pattern(tuple(map(entry, type.shape)), type.dtype)


def require_tensors(result: Any, parameters: Sequence[Parameter]) -> None:
    """A method without @shaped that works with nests may hand its caller no Python values.

    A call would make tensors of them. With this error it is inlined, and they stay as they are.
    """
    leaves, nest = flatten(result, _is_opaque)
    is_flat = all(member.is_leaf for member in nest.members) and nest.kind not in (list, dict)
    if is_flat and has_only_tensors(parameters) and not _is_opaque(result):
        return
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise NeedsInliningError(f"it returns {described(result)}, and not only tensors.")


def checked_call(parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a method's own code gets, for those of a call with real shapes."""
    return as_seen(parameters, checked_arguments(parameters, flattened(parameters, arguments)))
