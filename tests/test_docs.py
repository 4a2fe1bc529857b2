"""Runs the examples in the README and the docs."""

import functools
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from frameworks import INSTALLED, gradients
from installed import needs

from isolayer import layers, lower, ops
from isolayer.cli import main
from isolayer.spec.ops.record import unary

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_readme(tmp_path):
    needs("torch")
    spec, generated, usage = examples(ROOT / "README.md")
    (tmp_path / "models.py").write_text(spec)
    assert main(["build", str(tmp_path / "models.py")]) == 0
    assert generated.partition("\n")[2] in (tmp_path / "models_torch.py").read_text()
    subprocess.run([sys.executable, "-c", usage], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "checks",
    [pytest.param(False, marks=pytest.mark.promises), pytest.param(True, marks=pytest.mark.slow)],
)
def test_the_tutorial_step_by_step(checks, tmp_path):
    needs("torch", "jax")
    for file in examples(TUTORIAL):
        (tmp_path / file.split()[1]).write_text(file)
    programs = {"isolayer": [sys.executable, "-m", "isolayer.cli"], "python": [sys.executable]}
    for program, *rest in map(
        str.split, re.findall(r"^\$ (.*)", TUTORIAL.read_text("utf-8"), re.M)
    ):
        if checks or rest[0] != "check":
            subprocess.run([*programs[program], *rest], cwd=tmp_path, check=True)


def test_the_kernel_tutorial_is_the_example_that_the_tests_check():
    blocks = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/extending/kernels.md").read_text("utf-8"), re.S
    )
    example = (ROOT / "examples/rms_norm.py").read_text("utf-8")
    assert "\n\n".join(blocks) == example
    assert len(example.splitlines()) < 60


def test_the_op_in_contributing():
    [example] = examples(ROOT / "CONTRIBUTING.md")
    exec(example, scope := {"np": np, "unary": functools.partial(unary, is_listed=False)})
    for backend in INSTALLED:
        y, slopes = gradients(lower(layers.Sequential([scope["softsign"]]), backend), [-1.0, 3.0])
        np.testing.assert_allclose([y, slopes["x"]], [[-0.5, 0.75], [0.25, 0.0625]])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != TUTORIAL], ids=lambda p: p.name
)
@pytest.mark.promises
def test_a_pages_examples_and_their_assertions(page):
    for example in examples(page):
        exec(compile(example, page.name, "exec"), {"__name__": "example"})


def test_the_generated_pages_list_every_op_and_layer_and_show_examples_as_code(monkeypatch):
    pytest.importorskip("mkdocs")
    monkeypatch.syspath_prepend(ROOT / "docs/reference")
    write = runpy.run_path(str(ROOT / "docs/reference/hook.py"))["on_page_markdown"]

    def page(name):
        source = (ROOT / "docs" / name).read_text("utf-8")
        return write(source, SimpleNamespace(file=SimpleNamespace(src_uri=name)))

    modules = {"fft", "linalg", "random"}
    names = {*ops.__all__, *(f"{m}.{name}" for m in modules for name in getattr(ops, m).__all__)}
    names -= modules
    assert set(re.findall(r"\[`([\w.]+)`\]\(reference/ops.md#", page("ops.md"))) == names
    assert set(re.findall(r"^\| `(\w+)\(", page("layers.md"), re.M)) == set(layers.__all__)
    for text in map(page, ("reference/api.md", "reference/ops.md")):
        assert "```pycon\n>>> " in text
        assert not re.search(r"^ *>>>", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.M)


def test_every_link_outside_the_manual_leads_somewhere():
    for page in ROOT.glob("*.md"):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), target
