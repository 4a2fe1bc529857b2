"""LLVM ends the process for a card or a PTX that it does not know, so each compiles in its own."""

import subprocess
import sys

import pytest

from isolayer.kernels.machinery import architectures
from isolayer.kernels.machinery.architectures import ARCHITECTURES, find_architecture
from isolayer.kernels.machinery.bound import MachineError

ENDS = ["sm_75", "sm_103", "sm_110", "sm_121"]
COMPILING = """
import sys
from isolayer.kernels.machinery.architectures import find_architecture
from isolayer.kernels.machinery.ptx import compile_launch
from isolayer.kernels.workloads import schedule_for

for card in map(find_architecture, sys.argv[1:]):
    compile_launch(schedule_for("masked_product", "bfloat16"), 0, card.name)
    code = compile_launch(schedule_for("keep_top_k wide"), 0, card.name).asm
    if card.is_nvidia:
        assert f".version {card.ptx / 10}" in code["ptx"] and f".target {card.name}" in code["ptx"]
    else:
        assert card.name in code["amdgcn"]
"""


@pytest.mark.parametrize(
    "names",
    [ENDS, pytest.param(ARCHITECTURES, marks=pytest.mark.slow)],
    ids=["oldest and newest", "all"],
)
def test_each_compiles_with_its_own_ptx(names):
    known = [
        name for name in names if ARCHITECTURES[name].triton <= architectures._triton_release()
    ]
    done = subprocess.run([sys.executable, "-c", COMPILING, *known], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(
    ("card", "name"),
    [
        (90, "sm_90"),
        ("12.1", "sm_121"),
        ("SM_90", "sm_90"),
        ("sm_90a", "sm_90"),
        ("gfx90a", "gfx90a"),
    ],
)
def test_a_card_has_several_names(card, name):
    assert find_architecture(card).name == name


@pytest.mark.parametrize("card", [61, 130, "sm_999", "gfx90", "h100", ""])
def test_an_unknown_card(card):
    with pytest.raises(MachineError, match=r"is unknown.*sm_121.*upgrade isolayer"):
        find_architecture(card)


def test_a_card_that_is_newer_than_triton(monkeypatch):
    monkeypatch.setattr(architectures, "_triton_release", lambda: (3, 6))
    with pytest.raises(MachineError, match=r"3.6 cannot compile for sm_110. Install Triton 3.7"):
        find_architecture(110)
