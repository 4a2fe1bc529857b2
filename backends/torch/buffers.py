"""Reads a buffer that the same call goes on to change."""

from typing import Any

import torch


@torch.library.custom_op("isolayer::opaque_copy", mutates_args=())
def _opaque_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.empty_like)


@_opaque_copy.register_vmap
def _copy_all(info: Any, axes: Any, x: torch.Tensor) -> Any:
    return _opaque_copy(x), axes[0]


def snapshot(buffer: torch.Tensor) -> torch.Tensor:
    # A compiled backward pass may repeat a plain clone, from the buffer's new value.
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return _opaque_copy(buffer.detach())
    return buffer.clone()
