"""The example call: its tensors by name, and the same call at other sizes."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.syntax import is_name
from isolayer.importers.private import tree_leaves, tree_map
from isolayer.importers.state import holds_tensors
from isolayer.spec import SpecError


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]


def plain(result: Any, dropped: Callable[[object], None] = lambda _: None) -> Any:
    """In the containers that a spec has. A record becomes a dict, and what is no tensor None."""
    if isinstance(result, torch.Tensor) or result is None:
        return result
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        members = {key: plain(value, dropped) for key, value in result.items()}
        return {key: x for key, x in members.items() if x is not None or result[key] is None}
    if isinstance(result, list | tuple):
        kind = list if isinstance(result, list) else tuple
        return getattr(result, "_make", kind)([plain(value, dropped) for value in result])
    dropped(result)
    return None


def _filled(original: Any, own: Any) -> Any:
    """`original`, with the tensors of `own`, which is in the containers of `plain`."""
    if own is None or isinstance(original, torch.Tensor):
        return original if own is None else own
    if isinstance(original, list | tuple):
        members = [*map(_filled, original, own)]
        return getattr(original, "_make", type(original))(members)
    if isinstance(original, Mapping):
        filled = copy.copy(original) if isinstance(original, MutableMapping) else dict(original)
        for key, member in own.items():
            filled[key] = _filled(original[key], member)
        return filled
    record = copy.copy(original)
    for name, member in own.items():
        object.__setattr__(record, name, _filled(getattr(original, name), member))
    return record


def _refuse_hidden_tensors(given: object) -> None:
    if holds_tensors(given):
        raise SpecError(
            f"an argument holds tensors in a {type(given).__name__}. Leave it out, or wrap the "
            "module in one that takes them in tuples, lists, dicts or dataclasses."
        )


def _unshared(given: Any) -> Any:
    """A call may fill an object of the user's, such as an empty cache."""
    is_object = hasattr(given, "__dict__") and not (callable(given) or inspect.ismodule(given))
    return copy.deepcopy(given) if is_object and not tensors_in(plain(given)) else given


class Example:
    """Arguments that hold tensors are the spec's. The others stay as they are given."""

    def __init__(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        parameters = inspect.signature(module.forward).parameters
        positional = [k for k, p in parameters.items() if p.kind < p.VAR_POSITIONAL]
        self._places: dict[str, int | str] = {}
        self._given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        order = {name: at for at, name in enumerate(parameters)}
        for place in [*range(len(args)), *sorted(kwargs, key=lambda k: order.get(k, len(order)))]:
            wish = place if isinstance(place, str) else [*positional[place:], "x"][0]
            if tensors_in(plain(self._given[place])):
                taken = {*self._places, "self", "training", "ops", "np", "math"}
                self._places[free_name(wish if is_name(wish) else "x", taken)] = place
        self.has_fixed_sizes = False  # but for the first of each tensor
        self.fixed = [
            place if isinstance(place, str) else [*positional[place:], f"argument {place}"][0]
            for place in self._given
            if place not in self._places.values()
        ]
        for given in self._given.values():
            plain(given, _refuse_hidden_tensors)
        for name, place in self._places.items():
            others: list[object] = []
            plain(self._given[place], others.append)
            self.fixed += [f"what is no tensor in {name}"] * bool(others)
        self.arguments: dict[str, Any] = {
            name: tree_map(own_copy, plain(self._given[place]))
            for name, place in self._places.items()
        }

    def in_call(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The module's own call, with these in place of the example's arguments."""
        places = ((self._places[name], x) for name, x in arguments.items())
        given = {place: _unshared(x) for place, x in self._given.items()}
        given |= {place: _filled(self._given[place], x) for place, x in places}
        args = tuple(x for place, x in given.items() if isinstance(place, int))
        return args, {place: x for place, x in given.items() if isinstance(place, str)}

    def copied_call(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same with copies, which the module may write to."""
        return self.in_call(copy.deepcopy(arguments))


def unpacked(made: object) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
    """From `module, x, y`, `module, args`, `module, kwargs` or `module, args, kwargs`."""
    match made:
        case (torch.nn.Module() as module, tuple() | list() as args):
            return module, tuple(args), {}
        case (torch.nn.Module() as module, Mapping() as kwargs):
            return module, (), dict(kwargs)
        case (torch.nn.Module() as module, tuple() | list() as args, Mapping() as kwargs):
            return module, tuple(args), dict(kwargs)
        case (torch.nn.Module() as module, *args) if args and isinstance(made, tuple):
            return module, tuple(args), {}
    raise SpecError(
        f"the function gave a {type(made).__name__}. Have it return the module and its example "
        "arguments, as in `return model, (x,)`."
    )


def own_copy(x: Any) -> Any:
    """One tensor as two arguments would be captured as one."""
    if not isinstance(x, torch.Tensor):
        return x
    x = x.detach().cpu().clone(memory_format=torch.contiguous_format)
    return x.float() if x.is_floating_point() else x


def resized(arguments: dict[str, Any], shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Each tensor in its new shape. Its own entries are repeated, so that indices stay valid."""
    remaining = iter(shapes)

    def in_shape(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        is_sorted = x.ndim == 1 and x.dtype == torch.int64 and bool((x[1:] >= x[:-1]).all())
        for axis, size in enumerate(next(remaining)):
            own, positions = max(x.shape[axis], 1), torch.arange(size)
            x = x.index_select(axis, positions % own)
            if x.is_floating_point():  # PyTorch would order the ties of a sort as it likes
                shrinking = 1 - (positions // own) * (1 + axis) / 128
                x = x * shrinking.view(-1, *[1] * (x.ndim - 1 - axis))
        return x.sort().values if is_sorted else x.clone()  # as offsets must be

    return tree_map(in_shape, arguments)
