"""Copies of the top-k kernel with a fault in their source, which generated code can name."""

import dataclasses
import importlib.util
import sys
import tempfile
import types
from pathlib import Path

from isolayer.kernels import keep_top_k

_FOLDER = tempfile.TemporaryDirectory()  # Triton and Numba read a kernel's file


def install(name, part, old, new):
    package = f"isolayer.kernels.{name}"
    if package in sys.modules:
        return
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].KERNEL = dataclasses.replace(keep_top_k.KERNEL, name=name)
    for each in ("cpu", "gpu"):
        module = keep_top_k.KERNEL.part(each)
        if each == part:
            source = Path(module.__file__).read_text("utf-8")
            assert source.count(old) == 1, old
            file = Path(_FOLDER.name, f"{name}.py")
            file.write_text(source.replace(old, new), "utf-8")
            found = importlib.util.spec_from_file_location(f"{package}.{each}", file)
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(module)
            if each == "cpu":  # the fault is in `run`, so there is no need to compile again
                module._rows = keep_top_k.KERNEL.part(each)._rows
        sys.modules[f"{package}.{each}"] = module
