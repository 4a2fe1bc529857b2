"""Captures the call of a module for which the user has a spec as one operator."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from isolayer.importers import private
from isolayer.importers.examples import tensors_in


@torch.library.custom_op("isolayer::stand_in", mutates_args=())
def _stand_in(path: str, given: list[torch.Tensor], like: list[torch.Tensor]) -> list[torch.Tensor]:
    """The call of a module for which the user has a spec."""
    raise NotImplementedError("it is only ever captured")


@_stand_in.register_fake
def _(path: str, given: Any, like: Any) -> Any:
    return [*map(torch.empty_like, like)]


@contextlib.contextmanager
def with_stand_ins(
    module: nn.Module, paths: Collection[str], call: Callable[[], Any]
) -> Iterator[None]:
    """Each size of such a module's results follows the first equal size of its arguments."""
    seen: dict[str, list[tuple[list[int], Any]]] = {path: [] for path in paths}

    def note(path: str, _: Any, args: Any, kwargs: Any, result: Any) -> None:
        seen[path].append(([n for x in tensors_in((args, kwargs)) for n in x.shape], result))

    def stand_in(path: str, turns: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        given, (numbers, result) = tensors_in((args, kwargs)), next(turns)
        sizes = dict(zip(numbers[::-1], [n for x in given for n in x.shape][::-1], strict=True))
        like = [
            torch.empty([sizes.get(n, n) for n in y.shape], dtype=y.dtype)
            for y in tensors_in(result)
        ]
        results = iter(_stand_in(path, given, like))
        return private.tree_map(lambda y: next(results) if torch.is_tensor(y) else y, result)

    with contextlib.ExitStack() as undo:
        for path in paths:
            hook = functools.partial(note, path)
            undo.enter_context(
                module.get_submodule(path).register_forward_hook(hook, with_kwargs=True)
            )
        if paths:
            call()
    with contextlib.ExitStack() as undo:
        for path in paths:
            members = vars(module.get_submodule(path))
            members["forward"] = functools.partial(stand_in, path, itertools.cycle(seen[path]))
            undo.callback(members.pop, "forward")
        yield
