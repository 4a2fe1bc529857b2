"""An adapter for each backend, in a file of its name, that runs, trains and moves its models."""

import importlib

from isolayer.backends.registry import find_backend
from isolayer.conformance.workers.drivers.base import AnyDriver


def find_driver(backend: str) -> type[AnyDriver]:
    """The backend's driver class. This imports its framework."""
    find_backend(backend).require_installed()
    return importlib.import_module(f"{__name__}.{backend}").Driver
