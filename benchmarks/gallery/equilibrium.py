"""The gallery's deep equilibrium layer in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from examples.gallery import equilibrium
from isolayer.spec import replace


def fixed_point(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerance: float = 1e-4,
    max_steps: int = 50,
) -> Tensor:
    old, new = start, function(start)
    for _ in range(max_steps):
        if not (new - old).square().sum() > tolerance**2 * new.square().sum():
            break
        old, new = new, function(new)
    return new


class EquilibriumOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, injected: Tensor, weight: Tensor) -> Tensor:
        z = fixed_point(lambda z: torch.tanh(z @ weight + injected), torch.tanh(injected))
        ctx.save_for_backward(z, weight)
        return z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        z, weight = ctx.saved_tensors
        slope = 1 - z * z
        inner = slope * fixed_point(lambda u: (slope * u) @ weight.T + upstream, upstream)
        return inner, z.T @ inner


class Equilibrium(nn.Module):
    def __init__(self, n_in: int, n: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(n, n))
        self.inject = nn.Linear(n_in, n)

    def forward(self, x: Tensor) -> Tensor:
        return EquilibriumOf.apply(self.inject(x), self.weight)


def pair(is_small: bool) -> tuple[Any, ...]:
    sizes = (3, 32) if is_small else (784, 512)
    peer = Equilibrium(*sizes)
    spec = equilibrium.Equilibrium(*sizes, peer.weight.detach().numpy())
    spec = replace(spec, "inject.weight", peer.inject.weight.detach().T.numpy())
    spec = replace(spec, "inject.bias", peer.inject.bias.detach().numpy())
    shared = {
        "weight": lambda peer: peer.weight.grad,
        "inject.weight": lambda peer: peer.inject.weight.grad.T,
    }
    x = torch.randn(5 if is_small else 256, sizes[0])
    return spec, peer, (x,), (x,), shared
