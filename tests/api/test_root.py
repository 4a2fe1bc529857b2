"""Everything from one import root, which costs nothing until a name is used."""

import ast
import importlib
import inspect
import subprocess
import sys
from importlib import metadata

import pytest

import isolayer
from isolayer._old_modules import MOVED

LAZY = ["isolayer", "isolayer.spec", "isolayer.backends"]


def test_importing_the_root_loads_no_part():
    script = "import sys, isolayer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert {name for name in loaded if name.startswith(("isolayer", "numpy"))} == {
        "isolayer",
        "isolayer._exports",
        "isolayer._old_modules",
    }


@pytest.mark.parametrize("package", LAZY)
def test_a_type_checker_sees_the_names_that_a_program_gets(package):
    module = importlib.import_module(package)
    [branch] = [x for x in ast.parse(inspect.getsource(module)).body if isinstance(x, ast.If)]
    exec(ast.unparse(branch.body), seen := {})
    del seen["__builtins__"]
    names = [name for name in module.__all__ if name != "__version__"]
    assert seen == {name: module.__getattr__(name) for name in names}
    assert {*module.__all__} <= {*dir(module)}
    with pytest.raises(AttributeError, match="no attribute 'lowr'"):
        _ = module.lowr


def test_the_version_is_the_installed_one():
    assert isolayer.__version__ == metadata.version("isolayer")


@pytest.mark.parametrize("old", MOVED)
def test_an_old_name_gives_the_module_itself(old):
    module = importlib.import_module(f"isolayer.{old}")
    assert module is sys.modules[f"isolayer.{MOVED[old]}"]
    assert module.__spec__.name == f"isolayer.{MOVED[old]}"
