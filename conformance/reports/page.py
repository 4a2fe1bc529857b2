"""Reports as JSON, and as one HTML page."""

import dataclasses
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from isolayer.backends.registry import install_command
from isolayer.conformance.reports.pictures import KINDS, Picture
from isolayer.conformance.reports.report import Failure, Report, cell
from isolayer.spec import SpecError

FORMAT_VERSION = 1
_MOST_ENTRIES = 256
_DECADES = (-4, 2)  # of error over tolerance, from one end of a plot to the other


def _numbers(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are strings. A large array gives only its shape."""
    if isinstance(value, np.ndarray):
        values = value if value.dtype.kind in "bi" else value.astype(float)
        shown = _numbers(values.tolist()) if value.size <= _MOST_ENTRIES else None
        return {"shape": list(value.shape), "dtype": value.dtype.name, "values": shown}
    if isinstance(value, list | tuple):
        return [*map(_numbers, value)]
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _failure(failure: Failure) -> dict[str, Any]:
    return {**vars(failure), "case": failure.case and dict(vars(failure.case))}


def as_json(reports: Sequence[Report]) -> str:
    layers = [
        {
            "name": report.name,
            "seed": report.seed,
            "ok": report.ok,
            "results": [*map(dataclasses.asdict, report.results)],
            "failures": [*map(_failure, report.failures)],
            "left_out": report.left_out,
        }
        for report in reports
    ]
    whole = {"version": FORMAT_VERSION, "ok": all(r.ok for r in reports), "layers": layers}
    return json.dumps(_numbers(whole), indent=2, allow_nan=False) + "\n"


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


def as_html(reports: Sequence[Report]) -> str:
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


def _preview(array: Any) -> str:
    values = array if array.dtype.kind in "bi" else array.astype(float)
    return np.array2string(values, 88, 7, threshold=60, separator=", ")
