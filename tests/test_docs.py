"""Runs the examples in the README and the docs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from isolayer.cli import main
from isolayer.spec import ops

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_readme(tmp_path):
    spec, generated, usage = examples(ROOT / "README.md")
    (tmp_path / "models.py").write_text(spec)
    assert main(["build", str(tmp_path / "models.py")]) == 0
    assert generated.partition("\n")[2] in (tmp_path / "models_torch.py").read_text()
    subprocess.run([sys.executable, "-c", usage], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_a_pages_examples_and_their_assertions(page):
    for example in examples(page):
        exec(compile(example, page.name, "exec"), {"__name__": "example"})


def test_every_op_is_listed_and_every_link_leads_somewhere():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/ops.md").read_text("utf-8"))
    assert set(ops.__all__) <= set(listed)
    for page in [ROOT / "README.md", *PAGES]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), target
