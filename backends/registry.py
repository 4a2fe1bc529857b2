"""Finds backends: the folders here whose `__init__` has a `BACKEND`. Those import no framework."""

import functools
import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isolayer.spec.errors import SpecError

if TYPE_CHECKING:
    from isolayer.backends.codegen.dialect import Dialect
    from isolayer.backends.live.timed_call import TimedCall


@dataclass(frozen=True)
class Backend:
    name: str  # of its folder, and of the extra that installs it
    order: int  # its column in tables
    is_generated: bool = False  # the reference and the wrappers are not
    needs: str | None = None  # the package that a wrapper needs; the others need their namesake

    @property
    def is_wrapper(self) -> bool:
        """Whether it holds another backend's model, in a library above that framework."""
        return self.needs is not None

    @property
    def package(self) -> str:
        return self.needs or self.name

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def require_installed(self) -> None:
        if not self.is_installed:
            raise SpecError(
                f"the backend {self.name!r} needs {self.package}, which is not installed. "
                f"Run: {install_command(self.name)}"
            )

    @property
    def dialect(self) -> "Dialect":
        """How its code is spelled. This needs no framework."""
        return importlib.import_module(f"isolayer.backends.{self.name}.dialect").DIALECT

    @property
    def runtime(self) -> Any:
        """What generated code imports as `iso`."""
        return self._part("runtime")

    @property
    def storage(self) -> Any:
        """How `load` and `cast` change this backend's arrays."""
        return self._part("storage")

    @property
    def functional_call(self) -> Any:
        """How a wrapper runs this backend's classes on arrays that the wrapper holds."""
        return self._part("functional_call")

    @property
    def gradients(self) -> Any:
        """How this framework gives gradients and loses them, for `explain_gradients`."""
        return self._part("gradients")

    @property
    def timed_call(self) -> "type[TimedCall]":
        """How this framework's calls are compiled, waited for and measured, for `bench`."""
        return self._part("timed_call").TimedCall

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
    return [backend for backend in all_backends().values() if backend.is_generated]


def find_backend(name: str) -> Backend:
    if not isinstance(name, str) or name not in all_backends():
        raise SpecError(f"{name!r} is not a backend. Use one of: {', '.join(all_backends())}.")
    return all_backends()[name]


def find_native_backend(name: str) -> Backend:
    backend = find_backend(name)
    if not (backend.is_generated or backend.is_wrapper):
        others = ", ".join(backend.name for backend in generated_backends())
        raise SpecError(
            f"{name!r} is the reference, which runs the spec itself. Use one of: {others}."
        )
    return backend


def find_generated_backend(name: str) -> Backend:
    backend = find_native_backend(name)
    if backend.is_wrapper:
        raise SpecError(
            f"{name!r} has no file of its own. Build for the framework below it, and call "
            f'isolayer.backends.wrap(model, "{name}"); or call lower(spec, "{name}").'
        )
    return backend
