"""What files of release 0.1 leave unsaid: they give a kernel only by its name and its keywords."""

from collections.abc import Mapping
from typing import Any

from isolayer.kernels.machinery.bound import Layout


def _product_fits(x: Layout, weight: Layout, *others: Layout) -> bool:
    wanted = [weight.shape[1:], weight.shape][2 - len(others) :]  # a bias, and a mask
    has_rows = weight.ndim == 2 and x.shape[-1] == weight.shape[0]
    return has_rows and [each.shape for each in others] == wanted


def _product(x: Layout, weight: Layout, *others: Layout) -> list[tuple[tuple[int, ...], str]]:
    return [((*x.shape[:-1], weight.shape[1]), x.dtype)]


def _spline_fits(x: Layout, widths: Layout, heights: Layout, slopes: Layout) -> bool:
    return x.shape == widths.shape[:-1] == slopes.shape[:-1] and widths.shape == heights.shape


def _neighbors_fit(points: Layout, among: Layout, count: int) -> bool:
    return points.shape[:-2] == among.shape[:-2] and points.shape[-1] == among.shape[-1]


_SHAPES: dict[str, dict[str, Any]] = {
    "keep_top_k": {"fits": lambda x, k: True, "results": lambda x, k: [x]},
    "masked_product": {"fits": _product_fits, "results": _product, "follows_autocast": True},
    "nearest_indices": {
        "fits": _neighbors_fit,
        "results": lambda points, among, count: [((*points.shape[:-1], count), "int")],
    },
    "spline": {"fits": _spline_fits, "results": lambda x, *parameters: [x, x]},
    "top_k_product": {"fits": _product_fits, "results": _product, "follows_autocast": True},
}


def description(name: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `iso.kernel`."""
    absent = [] if attributes.get("biased", True) else [2]
    place = f"isolayer.kernels.{name}:kernel"
    return {"place": place, "options": attributes, "absent": absent, **_SHAPES[name]}
