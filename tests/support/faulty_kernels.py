"""Copies of the top-k kernel with a fault in their source, which generated code can name."""

import copy
import importlib.util
import sys
import tempfile
from pathlib import Path

from isolayer.kernels import keep_top_k

_FOLDER = tempfile.TemporaryDirectory()  # Triton and Numba read a kernel's file


def install(name, part, old, new):
    if name in sys.modules:
        return
    sound = importlib.import_module(f"{keep_top_k.__name__}.{part}")
    source = Path(sound.__file__).read_text("utf-8")
    assert source.count(old) == 1, old
    file = Path(_FOLDER.name, f"{name}.py")
    file.write_text(source.replace(old, new), "utf-8")
    found = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    module.kernel = copy.copy(keep_top_k.kernel)
    if part == "cpu":  # the fault is in `run`, so there is no need to compile again
        module._rows = sound._rows
        module.kernel.cpu(module.run)
    else:
        module.kernel.triton(module.launch)
