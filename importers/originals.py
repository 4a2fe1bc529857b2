"""An imported module as a port, for `isolayer check --against`."""

from collections.abc import Iterator
from typing import Any

import torch

from isolayer.importers.examples import Example, plain, unpacked
from isolayer.importers.intake import in_float32
from isolayer.importers.operators.draws import WithoutChance
from isolayer.spec.ir.values import join


def called_as_its_spec(made: object) -> tuple[torch.nn.Module, dict[str, int]]:
    """The module, which now takes and gives what its spec does; and the example's largest ints."""
    module, args, kwargs = unpacked(made)
    module = in_float32(module)
    example, fixed = Example(module, args, kwargs), list[WithoutChance]()

    def before(own: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if own.training:
            fixed.append(WithoutChance().__enter__())
        return example.in_call(dict(zip(example.arguments, args, strict=False)) | kwargs)

    def after(own: torch.nn.Module, args: Any, result: Any) -> Any:
        if fixed:
            fixed.pop().__exit__(None, None, None)
        return plain(result)

    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(after, always_call=True)
    return module, dict(_largest_ints(example.arguments, ""))


def _largest_ints(nest: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(nest, list | tuple):
        nest = dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if isinstance(nest, dict):
        for key, member in nest.items():
            yield from _largest_ints(member, join(path, str(key)))
    elif nest is not None and nest.numel() and nest.dtype in (torch.int64, torch.int32):
        yield path, max(int(nest.max()), 0)
