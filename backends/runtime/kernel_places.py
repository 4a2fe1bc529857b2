"""Finds the kernel that generated code names, and takes it along in a pickle.

A place is "module:name". Code that `lower` made adds "#token", which stands for one definition in
this process: a notebook may define the same name many times.
"""

import contextlib
import importlib
import pkgutil
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from isolayer.kernels.machinery.bound import Layout
from isolayer.spec.errors import SpecError
from isolayer.spec.kernel import Definition, Kernel, Part, definition_of

_FORMAT_VERSION = 1
_DEFINED: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()


def find(place: str, file: Path | None = None) -> Definition:
    """If it is not there, a stand-in whose parts say so, and which therefore fails on first use."""
    if place in _DEFINED:
        return _DEFINED[place]
    module, _, name = place.partition("#")[0].partition(":")
    try:
        if file and file.is_file():
            kernel = getattr(_module_at(module, file.resolve()), name)
        else:
            kernel = pkgutil.resolve_name(f"{module}:{name}")
        if not isinstance(kernel, Kernel):
            raise TypeError(f"it is {kernel!r}, and no kernel")
    except Exception as error:
        problem = f"{module}:{name} cannot be imported ({type(error).__name__}: {error})"

        def fail(*arrays: object) -> NoReturn:
            raise SpecError(problem)

        parts = dict.fromkeys(("cpu", "triton"), Part(fail))
        return Definition(name if name != "kernel" else module, parts=parts)
    return definition_of(kernel)


def _module_at(name: str, file: Path) -> ModuleType:
    """A built file is imported from wherever it is, so its spec's folder may not be on the path."""

    def is_it(module: object) -> bool:
        return Path(getattr(module, "__file__", None) or "").resolve() == file

    if is_it(sys.modules["__main__"]):
        return sys.modules["__main__"]
    root = file.parents[name.count(".") + (file.stem == "__init__")]
    sys.path.insert(0, str(root))
    try:
        module = importlib.import_module(name)
    finally:
        sys.path.remove(str(root))
    if not is_it(module):
        raise ImportError(f"another module named {name} hides {file}. Rename that file")
    return module


class Carried:
    """A kernel that a lowered model's classes need. It keeps its definition alive."""

    def __init__(self, place: str, definition: Definition | None, is_importable: bool) -> None:
        self.place, self._definition, self._is_importable = place, definition, is_importable
        if definition:
            _DEFINED[place] = definition

    def __deepcopy__(self, memo: object) -> "Carried":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """One from a notebook or a script goes by value, as far as it can."""
        code = None
        if self._definition and not self._is_importable:
            with contextlib.suppress(Exception):  # the other process then warns as it runs
                from isolayer.kernels.machinery.pickler import dumps

                code = dumps(self._definition)
        return _unpickled, (_FORMAT_VERSION, self.place, code)


def _unpickled(version: int, place: str, code: bytes | None) -> Carried:
    if version > _FORMAT_VERSION:
        raise SpecError("this pickle has a newer format of isolayer's. Upgrade isolayer.")
    definition = _DEFINED.get(place)
    if code and not definition:
        from isolayer.kernels.machinery.pickler import loads

        with contextlib.suppress(Exception):  # the model is whole without it, and warns as it runs
            definition = loads(code)
    return Carried(place, definition, is_importable=code is None)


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


_RELEASED: dict[str, dict[str, Any]] = {
    "keep_top_k": {"fits": lambda x, k: True, "results": lambda x, k: [x]},
    "masked_product": {"fits": _product_fits, "results": _product, "follows_autocast": True},
    "nearest_indices": {
        "fits": _neighbors_fit,
        "results": lambda points, among, count: [((*points.shape[:-1], count), "int")],
    },
    "spline": {"fits": _spline_fits, "results": lambda x, *parameters: [x, x]},
    "top_k_product": {"fits": _product_fits, "results": _product, "follows_autocast": True},
}


def as_released(name: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `iso.kernel`, where release 0.1 gave only a name and the options."""
    absent = [] if attributes.get("biased", True) else [2]
    place = f"isolayer.kernels.{name}:kernel"
    return {"place": place, "options": attributes, "absent": absent, **_RELEASED[name]}
