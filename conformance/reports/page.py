"""The HTML report, which `page.html` lays out."""

import math
from collections.abc import Sequence
from importlib import resources

import numpy as np

from isolayer.backends.registry import install_command
from isolayer.conformance.reports.pictures import KINDS, Picture
from isolayer.conformance.reports.results import cell
from isolayer.spec import SpecError
from isolayer.spec.ir.values import Array

_DECADES = (-4, 2)  # of error over tolerance, from one end of a plot to the other


def _position(error: float) -> float:
    """Along a logarithmic axis, in percent."""
    low, high = _DECADES
    return round(100 * (math.log10(min(max(error, 10.0**low), 10.0**high)) - low) / (high - low), 1)


def _paths(picture: Picture) -> list[str]:
    """For each kind of cell, an SVG path with a line along each run of them."""
    paths = []
    for kind in KINDS:
        edges = np.diff(np.pad(picture.cells == kind, [(0, 0), (1, 1)]).astype(int))
        runs = zip(np.argwhere(edges > 0), np.argwhere(edges < 0), strict=True)
        paths.append("".join(f"M{start} {row}.5H{stop}" for (row, start), (_, stop) in runs))
    return paths


def as_html(reports: Sequence[object]) -> str:
    """One page for several `Report`s, which only the template reads."""
    try:
        import jinja2
    except ImportError:
        raise SpecError(f"the HTML report needs jinja2. Run: {install_command('check')}") from None
    source = (
        resources.files("isolayer.conformance.reports").joinpath("page.html").read_text("utf-8")
    )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    ticks = [10.0**decade for decade in range(_DECADES[0], _DECADES[1] + 1)]
    return environment.from_string(source).render(
        reports=reports, cell=cell, position=_position, paths=_paths, ticks=ticks, preview=_preview
    )


def _preview(array: Array) -> str:
    values = array if array.dtype.kind in "bi" else array.astype(float)
    return np.array2string(values, 88, 7, threshold=60, separator=", ")
