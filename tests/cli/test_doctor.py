import pkgutil
import re
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from frameworks import INSTALLED
from installed import needs_a_framework

from isolayer import kernels
from isolayer.cli import doctor, main, resources
from isolayer.kernels.machinery.tilings import TILINGS, Tiling


@pytest.mark.slow
def test_it_tries_every_kernel_through_every_framework(capsys):
    needs_a_framework()
    assert main(["doctor"]) == 0
    rows = {
        line.split()[0]: line.split()[1:]
        for line in capsys.readouterr().out.splitlines()
        if line.strip()
    }
    assert len(rows["version"]) == len(INSTALLED)
    for folder in pkgutil.iter_modules(kernels.__path__):
        assert (
            not folder.ispkg
            or folder.name == "machinery"
            or rows[folder.name] == ["ok"] * len(INSTALLED)
        )


@pytest.fixture
def one_workload(monkeypatch):
    monkeypatch.setattr(resources, "WORKLOADS", ["spline"])


@pytest.mark.parametrize("card", ["sm_121", "gfx950"])
def test_it_compiles_for_a_card_that_is_not_here(card, one_workload, capsys):
    assert main(["doctor", "--architecture", card]) == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"spline +(\w+) +(\d+) +(\d+) +(\d+)", printed)
    assert [dtype for dtype, *_ in rows] == ["float16", "bfloat16", "float32"]
    assert all(16 <= int(registers) <= 255 for _, registers, *_ in rows)
    assert f"3 of 3 compiled for {card}" in printed


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_75", "sm_121", "gfx90a"])
def test_it_compiles_every_kernel(card, capsys):
    assert main(["doctor", "--architecture", card]) == 0
    assert set(re.findall(r"^ +(\w+) .*float32", capsys.readouterr().out, re.M)) == {*doctor.USES}


def test_a_kernel_that_does_not_compile_fails_it(one_workload, monkeypatch, capsys):
    monkeypatch.setitem(TILINGS, "spline", Tiling(1024, warps=3))
    assert main(["doctor", "--architecture", "sm_90"]) == 1
    assert "num_warps must be a power of 2" in capsys.readouterr().out


def test_an_unknown_card_or_a_missing_triton(monkeypatch, capsys):
    assert main(["doctor", "--architecture", "h100"]) == 2
    assert re.search("'h100' is unknown.*sm_90", capsys.readouterr().err)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["doctor", "--architecture", "sm_90"]) == 2
    assert "isolayer[triton]" in capsys.readouterr().err


@pytest.mark.parametrize(("releases", "code"), [((13,), 0), ((12, 13), 1)])
def test_libraries_for_two_releases_of_cuda(releases, code, monkeypatch, capsys):
    packages = [SimpleNamespace(name=f"nvidia-cudnn-cu{release}") for release in releases]
    monkeypatch.setattr(metadata, "distributions", lambda: packages)
    monkeypatch.setattr(doctor, "_try_kernels", lambda console: True)
    assert main(["doctor"]) == code
    assert ("two releases of CUDA (cudnn)" in capsys.readouterr().out) == bool(code)


def test_a_driver_that_no_framework_can_use(monkeypatch, capsys):
    needs_a_framework()
    monkeypatch.setattr(doctor, "driver_release", lambda: (11, 4))
    monkeypatch.setattr(doctor, "USES", {})
    monkeypatch.setattr(doctor, "_summary", lambda workers, backend: ("1.0", "CPU"))
    assert main(["doctor"]) == 0
    assert re.search("sees no GPU.*CUDA 11.4.*upgrade the driver", capsys.readouterr().out)
