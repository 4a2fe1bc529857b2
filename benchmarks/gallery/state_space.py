"""The gallery's selective state-space block in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.gallery import state_space
from isolayer.spec import replace


class SelectiveStateSpace(nn.Module):
    def __init__(self, n: int, n_state: int = 16, rank: int = 8) -> None:
        super().__init__()
        self.parts = rank, n_state, n_state
        self.log_rate = nn.Parameter(torch.arange(1, n_state + 1).log().repeat(2 * n, 1))
        self.skip = nn.Parameter(torch.ones(2 * n))
        self.expand = nn.Linear(n, 4 * n, bias=False)
        self.conv = nn.Conv1d(2 * n, 2 * n, 4, padding=3, groups=2 * n)
        self.select = nn.Linear(2 * n, rank + 2 * n_state, bias=False)
        self.step_size = nn.Linear(rank, 2 * n)
        self.contract = nn.Linear(2 * n, n, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x, gate = self.expand(x).chunk(2, -1)
        x = functional.silu(self.conv(x.mT)[..., : x.shape[1]].mT)
        low, b, c = self.select(x).split(self.parts, -1)
        step = functional.softplus(self.step_size(low))
        decays = torch.exp(step[..., None] * -self.log_rate.exp())
        terms = (step * x)[..., None] * b[:, :, None]
        state, states = 0, []
        for decay, term in zip(decays.unbind(1), terms.unbind(1), strict=True):
            state = decay * state + term
            states.append(state)
        y = torch.einsum("btds,bts->btd", torch.stack(states, 1), c) + x * self.skip
        return self.contract(y * functional.silu(gate))


def _in_our_layout(name: str, array: Tensor) -> Tensor:
    return array.permute(*reversed(range(array.ndim))) if name.endswith("weight") else array


def pair(is_small: bool) -> tuple[Any, ...]:
    sizes = (4, 3, 2) if is_small else (128, 16, 8)
    spec, peer, shared = state_space.SelectiveStateSpace(*sizes), SelectiveStateSpace(*sizes), {}
    for name, weight in peer.named_parameters():
        spec = replace(spec, name, _in_our_layout(name, weight.detach()).numpy())
        shared[name] = lambda _, name=name, weight=weight: _in_our_layout(name, weight.grad)
    x = torch.randn((2, 7, 4) if is_small else (4, 256, 128))
    return spec, peer, (x,), (x,), shared
