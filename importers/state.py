"""What a call may change in a module, and how that is put back."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from isolayer.importers import private

_DEEPEST = 3
_OF_PYTORCH = frozenset(vars(nn.Module()))


def _containers(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The lists, dicts and sets in a value, with the attributes of plain objects as dicts."""
    if not (callable(value) or inspect.ismodule(value) or isinstance(value, torch.Tensor)):
        value = value if isinstance(value, dict) else getattr(value, "__dict__", value)
    if isinstance(value, dict | list | set):
        yield value
        for member in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from _containers(member, depth - 1)


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Afterwards each attribute holds what it did. The entries of tensors are not put back."""
    found = {id(x): x for each in module.modules() for x in _containers(vars(each))}
    copies = [(x, [*x.items()] if isinstance(x, dict) else [*x]) for x in found.values()]
    try:
        yield
    finally:
        for container, entries in copies:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(entries)


def _copy_of(x: torch.Tensor) -> torch.Tensor:
    own = x.detach().clone()
    return nn.Parameter(own, x.requires_grad) if isinstance(x, nn.Parameter) else own


@contextlib.contextmanager
def on_copies(module: nn.Module, copy_of: Callable[[Any], Any] = _copy_of) -> Iterator[None]:
    """The module holds copies of all its tensors, which a call may write to.

    `torch.func.functional_call` would leave its tensors in a module that has two names.
    """
    copies: dict[int, torch.Tensor] = {}
    with preserved(module):
        for each in module.modules():
            for holder in vars(each), private.buffers_of(each), private.parameters_of(each):
                for name, x in holder.items():
                    if isinstance(x, torch.Tensor):
                        if id(x) not in copies:
                            copies[id(x)] = copy_of(x)
                        holder[name] = copies[id(x)]
        yield


def holds_tensors(value: Any) -> bool:
    entries = (x.values() if isinstance(x, dict) else x for x in _containers(value))
    return any(isinstance(x, torch.Tensor) for own in entries for x in own)


def numbers_in(module: nn.Module) -> dict[str, str]:
    """By attribute, as text: its own numbers, and the lengths of its containers."""

    def summary(value: Any) -> list[Any]:
        entries = ([*(x.values() if isinstance(x, dict) else x)] for x in _containers(value))
        numbers = (y for x in entries for y in (len(x), *x))
        return [x for x in (value, *numbers) if isinstance(x, int | float)]

    own = vars(module).items()
    return {name: repr(summary(x)) for name, x in own if name not in _OF_PYTORCH}
