import subprocess
import sys

import numpy as np
import pytest
from installed import needs

from isolayer import load, lower
from isolayer.cli import main
from isolayer.cli.spec_files import load_specs, run_file

ORIGINAL = """
import torch
from torch import nn

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 40)
        self.register_buffer("buffer", torch.linspace(0, 1, 40), persistent=False)

    def forward(self, x, power=1, shift=None):
        return {"y": self.dense(x).tanh() ** power * self.buffer + shift[:, None]}

def make():
    torch.manual_seed(0)
    return Mixer(), (torch.randn(3, 4), 2), {"shift": torch.randn(3)}

def words():
    return nn.Sequential(nn.Embedding(9, 4), nn.Dropout(0.3)), torch.tensor([[0, 8], [3, 1]])

def broken():
    return nn.Sequential(nn.Linear(2, 2), nn.FractionalMaxPool2d(1, 1)), torch.ones(1, 2, 2)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    needs("torch")
    (tmp_path / "original.py").write_text(ORIGINAL)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.promises
def test_the_files_are_a_spec_to_keep(folder, capsys):
    assert main(["import", "original.py:make", "-o", "mixer.py"]) == 0
    assert "verified: the largest relative difference is" in capsys.readouterr().out
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "mixer.py"], check=True)
    model = load(lower(load_specs(folder / "mixer.py")["Model"], "numpy"), "mixer.safetensors")
    module, (x, power), given = run_file(folder / "original.py").make()
    expected = module(x, power, **given)["y"].detach()
    np.testing.assert_allclose(model(x.numpy(), given["shift"].numpy())["y"], expected, atol=1e-6)
    assert main(["import", "original.py:make", "-o", "mixer.py"]) == 2
    assert "mixer.py exists" in capsys.readouterr().err
    against = "--against", "torch=original.py:make", "--check", "values,gradients"
    assert main(["check", "mixer.py", *against]) == 0


@pytest.mark.slow
def test_a_pair_with_ids_and_dropout_is_checked_whole(folder, capsys):
    assert main(["import", "original.py:words", "-o", "words.py"]) == 0
    arguments = ["check", "words.py", "--against", "torch=original.py:words"]
    assert main(arguments) == 0
    (folder / "words.py").write_text((folder / "words.py").read_text().replace("0.3", "0.2"))
    assert main([*arguments, "--check", "values"]) == 1
    assert "training=True" in capsys.readouterr().out


@pytest.mark.promises
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["original.py:broken", "-o", "spec.py"], "has no translation"),
        (["original.py", "-o", "spec.py"], "is not FILE:NAME"),
        (["original.py:made", "-o", "spec.py"], "has no function 'made'"),
        (["original.py:Mixer", "-o", "spec.py"], "Have it return the module and its example"),
        (["original.py:make", "-o", "original.py", "--force"], "other than original.py"),
    ],
)
def test_a_failed_import_writes_nothing(folder, capsys, arguments, message):
    assert main(["import", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [file.name for file in folder.glob("*.*")] == ["original.py"]


OWN_CODE = """
import torch
from isolayer import Layer, ops
from isolayer import ops as aliased
from isolayer.importers import Importer

SLOPE = 2.0

class Tanh(Layer):
    def forward(self, x):
        return {}.relu(x * SLOPE) / SLOPE

importer = Importer({{torch.ops.aten.tanh: ops.tanh}}, {{"0": Tanh()}})

def make():
    return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), torch.randn(2, 3)
"""


@pytest.mark.promises
def test_the_copy_of_the_users_code_is_what_is_verified(folder, capsys):
    (folder / "own.py").write_text(OWN_CODE.format("aliased"))
    assert main(["import", "own.py:make", "-o", "spec.py"]) == 2
    assert "without `as`" in capsys.readouterr().err
    (folder / "own.py").write_text(OWN_CODE.format("ops"))
    assert main(["import", "own.py:make", "-o", "spec.py"]) == 0
    model = lower(run_file(folder / "spec.py").model, "numpy")
    np.testing.assert_allclose(model([[-1, 0, 1]]), [[0, 0, np.tanh(1)]])
