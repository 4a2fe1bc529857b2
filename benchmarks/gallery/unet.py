"""The gallery's U-Net in plain PyTorch."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.gallery import unet
from isolayer.spec import replace


def block(n_in: int, n_out: int) -> nn.Module:
    first, second = (nn.Conv2d(n, n_out, 3, padding=1, bias=False) for n in (n_in, n_out))
    norms = nn.BatchNorm2d(n_out), nn.BatchNorm2d(n_out)
    return nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1], nn.ReLU())


class UNet(nn.Module):
    def __init__(self, n_in: int, n_out: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.ModuleList(block(a, b) for a, b in pairwise((n_in, *widths)))
        self.up = nn.ModuleList(block(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], n_out, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, skip in zip(self.up, reversed(skips), strict=True):
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = up(torch.cat([skip, x], 1))
        return self.head(x)


def pair(is_small: bool) -> tuple[Any, ...]:
    sizes = (3, 2, (4, 6, 8) if is_small else (32, 64, 128, 256))
    spec, peer, shared = unet.UNet(*sizes), UNet(*sizes), {}
    for name, conv in peer.named_modules():
        if isinstance(conv, nn.Conv2d):
            parent, _, at = name.rpartition(".")
            path = f"{parent}.layers.{at}.weight" if parent else "head.weight"
            spec = replace(spec, path, conv.weight.detach().permute(2, 3, 1, 0).numpy())
            shared[path] = lambda _, conv=conv: conv.weight.grad.permute(2, 3, 1, 0)
    spec = replace(spec, "head.bias", peer.head.bias.detach().numpy())
    x = torch.randn((2, 3, 9, 14) if is_small else (4, 3, 96, 96))
    return spec, peer, (x.movedim(1, -1).contiguous(),), (x,), shared
