"""Finds backends: the folders here whose `__init__` has a `BACKEND`. Those import no framework."""

import functools
import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isolayer.backends.printing.dialect import Dialect
from isolayer.spec.errors import SpecError


@dataclass(frozen=True)
class Backend:
    name: str  # of its folder, of the package that it needs, and of the extra that installs that
    dialect: Dialect | None  # None for the reference, which is never generated
    order: int  # its column in tables

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    def require_installed(self) -> None:
        if not self.is_installed:
            raise SpecError(
                f"the backend {self.name!r} needs {self.name}, which is not installed. "
                f"Run: {install_command(self.name)}"
            )

    @property
    def runtime(self) -> Any:
        """What generated code imports as `iso`."""
        return self._part("runtime")

    @property
    def driver(self) -> Any:
        """How the conformance suite differentiates, trains and moves this backend's models."""
        return self._part("driver").Driver

    @property
    def storage(self) -> Any:
        """How `load` and `cast` change this backend's arrays."""
        return self._part("storage")

    @property
    def gradients(self) -> Any:
        """What `explain_gradients` knows of this framework's habits."""
        return self._part("gradients")

    def _part(self, part: str) -> Any:
        self.require_installed()
        return importlib.import_module(f"isolayer.backends.{self.name}.{part}")


def install_command(extra: str) -> str:
    return f'pip install "isolayer[{extra}]"'


@functools.cache
def all_backends() -> dict[str, Backend]:
    folders = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.ispkg]
    packages = (importlib.import_module(f"isolayer.backends.{folder}") for folder in folders)
    found = [package.BACKEND for package in packages if hasattr(package, "BACKEND")]
    return {backend.name: backend for backend in sorted(found, key=lambda b: b.order)}


def generated_backends() -> list[Backend]:
    return [backend for backend in all_backends().values() if backend.dialect]


def find_backend(name: str) -> Backend:
    if not isinstance(name, str) or name not in all_backends():
        raise SpecError(f"{name!r} is not a backend. Use one of: {', '.join(all_backends())}.")
    return all_backends()[name]


def find_generated_backend(name: str) -> Backend:
    backend = find_backend(name)
    if not backend.dialect:
        others = ", ".join(backend.name for backend in generated_backends())
        raise SpecError(
            f"{name!r} is the reference, which runs the spec itself. Use one of: {others}."
        )
    return backend
