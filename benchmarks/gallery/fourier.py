"""The Fourier neural operator in plain PyTorch, and the gallery's with the same weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from examples.gallery import fourier
from isolayer import Layer
from isolayer.spec import replace


class SpectralConv(nn.Module):
    def __init__(self, n: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.top = nn.Parameter(torch.rand(n, n, modes, modes, dtype=torch.cfloat) / n**2)
        self.bottom = nn.Parameter(torch.rand(n, n, modes, modes, dtype=torch.cfloat) / n**2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        m, spectrum = self.modes, torch.fft.rfft2(x)
        kept = torch.zeros(spectrum.shape, dtype=torch.cfloat, device=x.device)
        kept[:, :, :m, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :m, :m], self.top)
        kept[:, :, -m:, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -m:, :m], self.bottom)
        return torch.fft.irfft2(kept, s=x.shape[-2:])


class FourierOperator(nn.Module):
    def __init__(self, n_in: int, n_out: int, n: int, modes: int, depth: int) -> None:
        super().__init__()
        self.lift = nn.Conv2d(n_in, n, 1)
        self.spectral = nn.ModuleList(SpectralConv(n, modes) for _ in range(depth))
        self.local = nn.ModuleList(nn.Conv2d(n, n, 1) for _ in range(depth))
        self.project = nn.Sequential(nn.Conv2d(n, 4 * n, 1), nn.GELU(), nn.Conv2d(4 * n, n_out, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = functional.gelu(spectral(x) + local(x))
        return self.project(x)


def _modes(top: torch.Tensor, bottom: torch.Tensor) -> torch.Tensor:
    return torch.cat([top, bottom], 2).permute(2, 3, 0, 1)


def pair(is_small: bool) -> tuple[Layer, nn.Module, tuple, tuple, dict[str, Callable]]:
    """The full size is the paper's for Navier-Stokes: 20 grids of 64 x 64, and 12 modes."""
    torch.manual_seed(0)
    sizes = (3, 2, 4, 2, 2) if is_small else (12, 1, 32, 12, 4)
    x = torch.randn((2, 3, 6, 7) if is_small else (20, 12, 64, 64))
    spec, peer, weights = fourier.FourierOperator(*sizes), FourierOperator(*sizes), {}
    dense = {"lift": peer.lift, "project.layers.0": peer.project[0]}
    dense["project.layers.1"] = peer.project[2]
    for at, (spectral, local) in enumerate(zip(peer.spectral, peer.local, strict=True)):
        dense[f"local.{at}"], both = local, _modes(spectral.top, spectral.bottom)
        weights |= {f"spectral.{at}.real": both.real, f"spectral.{at}.imag": both.imag}
    for path, conv in dense.items():
        weights |= {f"{path}.weight": conv.weight[:, :, 0, 0].T, f"{path}.bias": conv.bias}
    for path, weight in weights.items():
        spec = replace(spec, path, weight.detach().numpy())

    def first_modes(peer: nn.Module) -> torch.Tensor:
        return _modes(peer.spectral[0].top.grad, peer.spectral[0].bottom.grad)

    shared = {
        "lift.weight": lambda peer: peer.lift.weight.grad[:, :, 0, 0].T,
        "spectral.0.real": lambda peer: first_modes(peer).real,
        "spectral.0.imag": lambda peer: first_modes(peer).imag,
    }
    return spec, peer, (x.movedim(1, -1).contiguous(),), (x,), shared
