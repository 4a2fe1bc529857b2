"""A pickler that sends specs by value, so that those from a notebook reach another process."""

import io
import sys
import threading
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import cloudpickle

from isolayer.backends.codegen.kernel_names import is_installed
from isolayer.kernels.machinery.pickler import reduce_kernel_part
from isolayer.spec import Layer, SpecError
from isolayer.spec.structure import first_paths, structure_of

_REGISTRY_LOCK = threading.Lock()  # cloudpickle's registry is global


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.added: list[ModuleType] = []

    def take_along(self, part: object, unless_importable: bool = False) -> None:
        name = getattr(part, "__module__", None) or ""
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or name.startswith("isolayer.") or is_installed(file):
            return
        is_needed = not (unless_importable and _is_importable(name, file))
        if is_needed and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.added.append(sys.modules[name])

    def reducer_override(self, part: object) -> object:
        if isinstance(part, FunctionType | type):
            self.take_along(part, unless_importable=True)
        if isinstance(part, CodeType):  # cloudpickle hides the file, which failures should name
            make, parts = self.dispatch_table[CodeType](part)
            return make, tuple(part.co_filename if x == "<dynamic-code>" else x for x in parts)
        found = reduce_kernel_part(part)
        return super().reducer_override(part) if found is NotImplemented else found


def dumps(value: object, spec: Layer, *functions: object) -> bytes:
    """The modules that define the spec and the functions go along, unless they are installed."""
    layers, file = first_paths(spec), io.BytesIO()
    parts = [part for x in layers for part in (*type(x).__mro__, *structure_of(x).statics.values())]
    with _REGISTRY_LOCK:
        pickler = _Pickler(file)
        try:
            for part in (*parts, *functions):
                pickler.take_along(part)
            pickler.dump(value)
        except Exception as error:
            raise SpecError(
                f"the spec or its port cannot be sent to the processes that check it: {error}. "
                "Keep open files, locks and the like out of its fields and methods."
            ) from error
        finally:
            for module in pickler.added:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _is_importable(name: str, file: str) -> bool:
    found = PathFinder.find_spec(name.partition(".")[0])
    places = (found.submodule_search_locations or [found.origin or ""]) if found else []
    return any(Path(file).is_relative_to(place) for place in places)
