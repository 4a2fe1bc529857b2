"""The public names and their docstrings, for the reference pages and the test of their examples."""

import ast
import importlib
import importlib.util
import inspect
import itertools
from types import ModuleType

PARTS = (
    *("spec", "spec.init", "spec.ops", "spec.ops.fft", "spec.ops.linalg", "spec.ops.random"),
    *("layers", "conversions"),
    *("kernels", "backends", "conformance", "conformance.strategies", "cli"),
    *(["importers"] if importlib.util.find_spec("torch") else []),
)


def module_of(part: str) -> ModuleType:
    return importlib.import_module(f"isolayer.{part}")


def docstrings(part: str) -> dict[str, str]:
    """Each public name of a part that is no module, with its own docstring or else ""."""
    module = module_of(part)
    of_constants, found = _attribute_docstrings(module), {}
    for name in module.__all__:
        member = getattr(module, name)
        if not inspect.ismodule(member):
            text = member.__doc__ if callable(member) else of_constants.get(name)
            found[name] = inspect.cleandoc(text or "")
    return found


def _attribute_docstrings(module: ModuleType) -> dict[str, str]:
    """Editors show a string that follows an assignment, but Python does not keep it."""
    found = {}
    for pair in itertools.pairwise(ast.parse(inspect.getsource(module)).body):
        match pair:
            case ast.Assign([ast.Name(name)]), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found
