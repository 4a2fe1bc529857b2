"""A step of Glow in plain PyTorch, and the gallery's with the same weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from examples.gallery import glow
from isolayer import Layer
from isolayer.spec import replace


class GlowStep(nn.Module):
    def __init__(self, n: int, hidden: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(n, 1, 1))
        self.log_scale = nn.Parameter(torch.zeros(n, 1, 1))
        self.weight = nn.Parameter(torch.linalg.qr(torch.randn(n, n)).Q)
        self.net = nn.Sequential(
            nn.Conv2d(n // 2, hidden, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(hidden, hidden, 1),
            nn.ReLU(),
            nn.Conv2d(hidden, n, 3, padding=1),
        )
        nn.init.zeros_(self.net[-1].weight)
        nn.init.zeros_(self.net[-1].bias)

    def coupling(self, kept: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logit, offset = self.net(kept).chunk(2, 1)
        return functional.logsigmoid(logit + 2), offset

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = functional.conv2d((x + self.shift) * self.log_scale.exp(), self.weight[..., None, None])
        per_pixel = self.log_scale.sum() + torch.linalg.slogdet(self.weight).logabsdet
        kept, changed = x.chunk(2, 1)
        log_gain, offset = self.coupling(kept)
        z = torch.cat([kept, (changed + offset) * log_gain.exp()], 1)
        return z, x.shape[2] * x.shape[3] * per_pixel + log_gain.sum((1, 2, 3))

    def inverse(self, z: torch.Tensor) -> torch.Tensor:
        kept, changed = z.chunk(2, 1)
        log_gain, offset = self.coupling(kept)
        x = torch.cat([kept, changed * (-log_gain).exp() - offset], 1)
        x = functional.conv2d(x, self.weight.inverse()[..., None, None])
        return x * (-self.log_scale).exp() - self.shift


def pair(is_small: bool) -> tuple[Layer, nn.Module, tuple, tuple, dict[str, Callable]]:
    """The full size is the paper's first level for CIFAR-10, with 32 images."""
    torch.manual_seed(0)
    sizes, x = (4, 8), torch.randn(2, 4, 5, 6)
    if not is_small:
        sizes, x = (12, 512), torch.randn(32, 12, 16, 16)
    spec, peer = glow.GlowStep(*sizes), GlowStep(*sizes)
    with torch.no_grad():  # as after some training: zeros would hide most of the step
        for weight in (peer.shift, peer.log_scale, peer.weight, *peer.net[-1].parameters()):
            weight += 0.02 * torch.randn_like(weight)
    weights = {"shift": peer.shift.ravel(), "log_scale": peer.log_scale.ravel()}
    weights["weight"] = peer.weight.T
    for at, conv in enumerate(peer.net[::2]):
        weights[f"net.layers.{at}.weight"] = conv.weight.permute(2, 3, 1, 0)
        weights[f"net.layers.{at}.bias"] = conv.bias
    for path, weight in weights.items():
        spec = replace(spec, path, weight.detach().numpy())
    shared = {
        "log_scale": lambda peer: peer.log_scale.grad.ravel(),
        "weight": lambda peer: peer.weight.grad.T,
        "net.layers.0.weight": lambda peer: peer.net[0].weight.grad.permute(2, 3, 1, 0),
    }
    return spec, peer, (x.movedim(1, -1).contiguous(),), (x,), shared
