import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from isolayer.backends import lower, state
from isolayer.cli import main
from isolayer.cli.spec_files import load_specs
from isolayer.spec.initializer import Initializer

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMPORTS = "from isolayer.layers import *\nfrom isolayer.spec import *\n"
TREE = """\
Net: Sequential()
  field     tag        dtype  shape   count  sparsity
  layers.0: MaskedDense(n_in=2, n_out=2, activation=None)
    mask    buffer     bool   [2, 2]      4     25.0%
    weight  trainable  float  [2, 2]      4     25.0%
    bias    trainable  float  [2]         2
    kernel: masked_product
  layers.1: shared with layers.0
Total: 6 trainable (1 masked out, 16.7%), 4 in buffers

Top: TopK(k=1, fraction=None, by='value', axis=None)
  kernel: keep_top_k
Total: 0 trainable, 0 in buffers
"""


@pytest.fixture
def show(tmp_path, capsys):
    def run(text, *arguments):
        (tmp_path / "models.py").write_text(IMPORTS + text)
        return main(["show", str(tmp_path / "models.py"), *arguments]), capsys.readouterr()

    return run


def test_the_tree_counts_a_shared_layer_once(show):
    text = "net = Sequential([MaskedDense(2, 2, [[1, 1], [0, 1]])] * 2)\ntop = TopK(k=1)"
    code, printed = show(text)
    assert (code, printed.out) == (0, TREE)


def test_it_draws_the_models_own_masks_and_nothing_else(show, tmp_path, monkeypatch):
    drawn, draw = [], Initializer.draw
    monkeypatch.setattr(Initializer, "draw", lambda *a: drawn.append(a[2]) or draw(*a))
    _, printed = show("net = Sequential([MaskedDense(30, 30, init.bernoulli(0.5))])", "--seed", "5")
    assert [path for path in drawn if path] == ["layers.0.mask"]
    mask = state(lower(load_specs(tmp_path / "models.py")["Net"], "numpy", seed=5))["layers.0.mask"]
    assert f"({(~mask).sum()} masked out" in printed.out


def test_users_text_stays_text(show):
    text = """
class Named(Layer):
    note: str
    parts: dict

    @shaped("...")
    def forward(self, x):
        return x

net = Named("[bold]a[/x] :smile:" + "b" * 200, {"[red]\\x1b[2J": TopK(k=1)})
"""
    _, printed = show(text)
    assert f"note='[bold]a[/x] :smile:{'b' * 200}'" in printed.out
    assert r"parts.[red]\x1b[2J: TopK" in printed.out


def test_the_code_is_what_build_writes_and_needs_no_framework(tmp_path):
    file = Path(shutil.copy(FIXTURES / "spec_v1.py", tmp_path / "modèles.py"))
    file.write_text(f"{file.read_text()}\nprint('noise')")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'jax', 'tensorflow']));"
        "from isolayer.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "show", file, "--code", "jax"]
    printed = subprocess.run(command, check=True, capture_output=True).stdout
    assert list(tmp_path.iterdir()) == [file]
    main(["build", str(file)])
    assert printed == (tmp_path / "modèles_jax.py").read_bytes()


def test_code_on_a_terminal_is_coloured(show, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in show("net = Dense(1, 1)", "--code", "torch")[1].out


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", [], "holds no spec"),
        ("net = Sequential([Dense(2, 3), Dense(4, 5)])", [], "Dense at layers.1"),
        ("net = Dense(1, 1)", ["--code", "numpy"], "is the reference"),
        ("net = Dense(1, 1)", ["--code", ""], "is not a backend"),
    ],
)
def test_errors_exit_2(show, text, arguments, message):
    code, printed = show(text, *arguments)
    assert (code, printed.out) == (2, "")
    assert message in printed.err


def test_it_says_which_kernel_a_layer_takes_or_why_none(show):
    text = "a, b = (Sequential([TopK(k=k), Dense(32, 2)]) for k in (2, 3))"
    sparse, dense = show(text)[1].out.split("\n\n")
    assert "    kernel: top_k_product\n" in sparse
    assert "no top_k_product kernel: top-k keeps 3 of 32" in dense
