"""Linear algebra in PyTorch. A bad matrix gives NaN in its own entry, and never an error."""

import torch

from isolayer.backends.torch.functions import wide
from isolayer.backends.torch.private import is_transforming
from isolayer.backends.torch.transforms import without_autocast

_NEAR = 1 - 2.0**-16  # entries of an eigenvector that tie with its largest


def _is_finite(a: torch.Tensor) -> torch.Tensor:
    return a.isfinite().flatten(-2).all(-1)


def _identity_like(a: torch.Tensor) -> torch.Tensor:
    return torch.eye(a.shape[-2], a.shape[-1], dtype=a.dtype, device=a.device)


def _or_identity(a: torch.Tensor, is_good: torch.Tensor) -> torch.Tensor:
    return torch.where(is_good[..., None, None], wide(a), _identity_like(a))


def _or_nan(y: torch.Tensor, is_good: torch.Tensor, axes: int, like: torch.Tensor) -> torch.Tensor:
    """Each entry of the batch has so many axes."""
    return torch.where(is_good[(..., *[None] * axes)], y, torch.nan).to(like.dtype)


def _symmetric(a: torch.Tensor) -> torch.Tensor:
    half = wide(a) / 2
    return half + half.mT


def solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # With one axis fewer than `a`, it could be read as a batch of vectors.
    x, info = torch.linalg.solve_ex(wide(a), wide(b[None] if b.ndim == a.ndim - 1 else b))
    return _or_nan(x, _is_finite(a) & (info == 0), 2, a)


def solve_triangular(
    a: torch.Tensor, b: torch.Tensor, upper: bool = False, unitriangular: bool = False
) -> torch.Tensor:
    x = torch.linalg.solve_triangular(wide(a), wide(b), upper=upper, unitriangular=unitriangular)
    is_good = _is_finite(a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular)))
    if not unitriangular:
        is_good = is_good & (a.diagonal(0, -2, -1) != 0).all(-1)
    return _or_nan(x, is_good, 2, a)


def inv(a: torch.Tensor) -> torch.Tensor:
    inverse, info = torch.linalg.inv_ex(wide(a))
    return _or_nan(inverse, _is_finite(a) & (info == 0), 2, a)


def _cofactors(a: torch.Tensor) -> torch.Tensor:
    u, s, vh = torch.linalg.svd(a)
    others = torch.where(_identity_like(a).bool(), 1, s[..., None, :]).prod(-1)
    signs = (torch.linalg.det(u) * torch.linalg.det(vh)).sign()
    return without_autocast(torch.matmul, u * (signs[..., None] * others)[..., None, :], vh)


def det(a: torch.Tensor) -> torch.Tensor:
    """PyTorch's own gradient is 0 at a singular matrix, and its second derivative can be wrong."""
    x, is_good = wide(a), _is_finite(a)
    if not (x.requires_grad or is_transforming()):
        return _or_nan(torch.linalg.det(x), is_good, 0, a)
    y = torch.linalg.det(x.detach())
    is_singular = is_good & (y.abs() < torch.finfo(y.dtype).tiny)
    logarithm = torch.linalg.slogdet(_or_identity(x, ~is_singular))[1]
    y = y * (logarithm - logarithm.detach()).exp()
    can_ask = x.is_cpu and not torch.compiler.is_compiling() and not is_transforming()
    if not can_ask or is_singular.any():
        singular = torch.where(is_singular[..., None, None], x, 0)
        y = y + (_cofactors(singular.detach()) * (singular - singular.detach())).sum((-2, -1))
    return _or_nan(y, is_good, 0, a)


def slogdet(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (sign, logarithm), is_good = torch.linalg.slogdet(wide(a)), _is_finite(a)
    return _or_nan(sign.detach(), is_good, 0, a), _or_nan(logarithm, is_good, 0, a)


def cholesky(a: torch.Tensor) -> torch.Tensor:
    factor, info = torch.linalg.cholesky_ex(_symmetric(a))
    return _or_nan(factor, _is_finite(a) & (info == 0), 2, a)


def qr(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (q, r), is_good = torch.linalg.qr(wide(a)), _is_finite(a)
    flips = r.diagonal(0, -2, -1) < 0
    q, r = torch.where(flips[..., None, :], -q, q), torch.where(flips[..., None], -r, r)
    return _or_nan(q, is_good, 2, a), _or_nan(r, is_good, 2, a)


def eigh(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    is_good = _is_finite(a)
    values, vectors = torch.linalg.eigh(_symmetric(_or_identity(a, is_good)))
    if a.shape[-1]:
        sizes = vectors.detach().abs()
        first = (sizes >= _NEAR * sizes.amax(-2, keepdim=True)).byte().argmax(-2, keepdim=True)
        vectors = vectors * vectors.detach().gather(-2, first).sign()
    return _or_nan(values, is_good, 1, a), _or_nan(vectors, is_good, 2, a)


def svdvals(a: torch.Tensor) -> torch.Tensor:
    is_good = _is_finite(a)
    values = torch.linalg.svdvals(_or_identity(a, is_good))
    return _or_nan(torch.where(values == 0, 0, values), is_good, 1, a)
