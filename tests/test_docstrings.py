"""Every public name has a docstring with an example, and the example gives what it shows."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

from isolayer import ops

_REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "docs/reference/docstrings.py"))
DOCSTRINGS = {
    f"{part}.{name}": text
    for part in _REFERENCE["PARTS"]
    for name, text in _REFERENCE["docstrings"](part).items()
}
FLAGS = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS


def run_examples(name, text, scope):
    """Runs a docstring's examples, which may define names in `scope`; returns what went wrong."""
    test = doctest.DocTestParser().get_doctest(text, scope, name, None, 0)
    if not any(example.want for example in test.examples):
        return f"{name} needs a docstring with a `>>>` example that shows a result."
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, None, report.append, False)
    scope.update(test.globs)
    return "".join(report)


@pytest.fixture
def scope(tmp_path, monkeypatch):
    """What a reader is told to import. An example may write files in the current folder."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec("import numpy as np\nfrom isolayer import *", names)
    return names


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_the_example_of(name, scope):
    text = DOCSTRINGS[name]
    if name.startswith("spec.ops."):  # these use the helper `run`
        assert not run_examples("ops", inspect.getdoc(ops), scope)
    problems = run_examples(name, text, scope)
    assert not problems, problems
    assert not text.startswith(">>>"), "Say what it is in a first line."


@pytest.mark.parametrize("part", ["spec.ops", "spec.init", "layers"])
def test_each_example_uses_its_own_name(part):
    module = _REFERENCE["module_of"](part)
    for name, text in _REFERENCE["docstrings"](part).items():
        used = re.findall(rf"\b{part.rpartition('.')[2]}\.(\w+)", text.partition(">>>")[2])
        assert getattr(module, name) in [getattr(module, each) for each in used], name


@pytest.mark.parametrize("text", ["Words alone.", ">>> x = 1", ">>> 1 + 1\n3", ">>> 1 / 0\n1"])
def test_a_missing_or_wrong_example_is_found(text):
    assert run_examples("name", text, {})
