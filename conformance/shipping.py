"""Pickles specs by value, so that those from a notebook or a script reach another process."""

import sys
import sysconfig
import threading
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from isolayer.spec import Layer, SpecError
from isolayer.spec.structure import first_paths, structure_of

_REGISTRY_LOCK = threading.Lock()  # cloudpickle's registry is global


def dumps(value: Any, spec: Layer, *functions: Any) -> bytes:
    """The modules that define the spec and the functions go along, unless they are installed."""
    with _REGISTRY_LOCK:
        known = cloudpickle.list_registry_pickle_by_value()
        added = [
            module for module in _users_modules(spec, functions) if module.__name__ not in known
        ]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:
            raise SpecError(
                f"the spec or its port cannot be sent to the processes that check it: {error}. "
                "Keep open files, locks and the like out of its fields and methods."
            ) from error
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _users_modules(spec: Layer, functions: Iterable[Any]) -> set[ModuleType]:
    layers = first_paths(spec)
    parts = [part for x in layers for part in (*type(x).__mro__, *structure_of(x).statics.values())]
    names = {getattr(part, "__module__", None) or "" for part in (*parts, *functions)}
    modules = {sys.modules[name] for name in names & sys.modules.keys()}
    installed = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]
    return {
        module
        for module in modules
        if (file := getattr(module, "__file__", None))
        and not module.__name__.startswith("isolayer.")
        and not any(map(Path(file).is_relative_to, installed))
    }
