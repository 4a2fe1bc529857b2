"""Installs the last commit into new environments, and uses it from outside the checkout."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
SPEC = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]


def run(*command, folder=None, code=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-P", "-m", "build", "--outdir", folder, folder / "clone")
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    git = f"git+file://localhost{ROOT}"  # older pips need a host in a URL
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": git}


def installed(folder, *requirements):
    """The folder of the environment's programs."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-compile", *requirements)
    (folder / "models.py").write_text(SPEC)
    return folder / "env/bin"


@pytest.mark.parametrize(
    ("source", "backend"), [("wheel", "torch"), ("sdist", "jax"), ("git", "tensorflow")]
)
def test_one_framework_and_check_are_enough(source, backend, sources, tmp_path):
    pinned = ["torch==2.13.0"] * (backend == "torch")
    programs = installed(tmp_path, f"isolayer[{backend},check] @ {sources[source]}", *pinned)
    run(programs / "isolayer", "build", "models.py", folder=tmp_path)
    run(programs / "isolayer", "check", "models.py", "--json", "report.json", folder=tmp_path)
    [layer] = json.loads((tmp_path / "report.json").read_text())["layers"]
    statuses = {(each["backend"], each["check"]): each["status"] for each in layer["results"]}
    assert statuses.pop((backend, "kernels")) == "not run"
    assert [*statuses.values()] == ["passed"] * 8

    run(programs / "isolayer", "build", "models.py", "--standalone", folder=tmp_path)
    run(programs / "pip", "uninstall", "--yes", "isolayer", "safetensors")
    use = f"from models_{backend} import *; assert Classifier()([[1] * 64]).shape == (1, 10)"
    run(programs / "python", "-c", use, folder=tmp_path)


USES = """
import jax.numpy as jnp
from models import SparseDense
from models_jax import Classifier

SparseDense(4, n_out=2)
SparseDense("4", 2)  # wrong
SparseDense(4, 2, width=3)  # wrong
Classifier(seed=1).forward(jnp.ones((1, 64))).sum()
Classifier(sead=1)  # wrong
Classifier().forward(jnp.ones((1, 64)), 2)  # wrong
"""


def test_it_builds_with_no_framework_and_type_checkers_see_it(sources, tmp_path):
    programs = installed(tmp_path, f"isolayer @ {sources['wheel']}", "mypy")
    run(programs / "isolayer", "build", "models.py", folder=tmp_path)
    run(programs / "isolayer", "check", "models.py", folder=tmp_path, code=2)
    run(programs / "pip", "install", "--no-compile", "jax")
    (tmp_path / "uses.py").write_text(USES)
    found = run(programs / "mypy", "uses.py", folder=tmp_path, code=1)
    wrong = [f"uses.py:{n}" for n, line in enumerate(USES.split("\n"), 1) if "wrong" in line]
    assert re.findall(r"^(\S+:\d+): error", found, re.M) == wrong, found


def test_the_pre_commit_hook(tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "cache"))
    programs = installed(tmp_path, "pre-commit")
    hooks = [{"id": "isolayer-build-check", "args": ["models.py"]}]
    commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
    config = {"repos": [{"repo": str(ROOT), "rev": commit, "hooks": hooks}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(json.dumps(config))
    run("git", "init", tmp_path)
    run("git", "add", "models.py", ".pre-commit-config.yaml", folder=tmp_path)
    assert "stale" in run(programs / "pre-commit", "run", folder=tmp_path, code=1)
    run(sys.executable, "-m", "isolayer.cli", "build", "models.py", folder=tmp_path)
    run(programs / "pre-commit", "run", folder=tmp_path)
