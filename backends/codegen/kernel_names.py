"""How generated code names a user's kernel: a lowered model in memory, and a file by its module."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from isolayer.backends.runtime.kernel_places import Carried
from isolayer.spec.errors import SpecError
from isolayer.spec.kernel import Kernel, definition_of


def carried(kernel: Kernel) -> Carried:
    definition, module = definition_of(kernel), sys.modules.get(kernel.__module__)
    name = _name_in(module, kernel)
    is_importable = bool(name and _is_found_by_name(module))
    place = f"{kernel.__module__}:{name or definition.name}#{definition.token}"
    return Carried(place, definition, is_importable)


def place_from(folder: Path, kernel: Kernel) -> tuple[str, str | None]:
    """Its place, and the way from `folder` to its module's file, unless that is installed."""
    module = sys.modules.get(kernel.__module__)
    name, file = _name_in(module, kernel), getattr(module, "__file__", None)
    if not (module and name and file):
        raise SpecError(
            f"a built file could not import the kernel {definition_of(kernel).name}. Give it a "
            f"name at the top level of {kernel.__module__}, or build with --standalone."
        )
    if is_installed(file):
        return f"{module.__name__}:{name}", None
    stem = [] if Path(file).stem == "__init__" else [Path(file).stem]
    # A spec's own file runs under a name of ours.
    own = ".".join([*filter(None, [module.__package__]), *stem])
    return f"{own}:{name}", Path(os.path.relpath(Path(file).resolve(), folder.resolve())).as_posix()


def _name_in(module: ModuleType | None, kernel: Kernel) -> str | None:
    names = [name for name, value in vars(module).items() if value is kernel] if module else []
    return min(names, key=lambda name: name != definition_of(kernel).name, default=None)


def _is_found_by_name(module: ModuleType | None) -> bool:
    found = getattr(module, "__spec__", None)
    return bool(module and found and found.has_location and module.__name__ != "__main__")


@functools.cache
def is_installed(file: str) -> bool:
    folders = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return any(map(Path(file).is_relative_to, folders))
