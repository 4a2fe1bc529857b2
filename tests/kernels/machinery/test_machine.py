import ctypes
import sysconfig
from types import SimpleNamespace

import pytest

from isolayer.kernels.machinery import machine
from isolayer.kernels.machinery.architectures import ARCHITECTURES
from isolayer.kernels.machinery.bound import LaunchError, MachineError


def fail_to_launch(card=90):
    with machine.launching_on(card):
        raise LaunchError("Triton's own words")


@pytest.mark.parametrize(("number", "release"), [(12_080, (12, 8)), (13_000, (13, 0)), (0, None)])
def test_the_drivers_release(number, release, monkeypatch):
    def get_version(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = number

    driver = SimpleNamespace(cuDriverGetVersion=get_version)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert machine.driver_release() == release


@pytest.mark.parametrize(
    ("card", "needed", "older"),
    [
        ("sm_80", (11, 8), (11, 7)),
        ("sm_90", (12, 0), (11, 8)),
        ("sm_121", (12, 9), (12, 8)),
        ("sm_110", (13, 0), (12, 9)),
    ],
)
def test_the_oldest_driver_that_reads_each_ptx(card, needed, older, monkeypatch):
    monkeypatch.setattr(machine, "driver_release", lambda: needed)
    machine.require_driver_for_ptx(ARCHITECTURES[card])
    monkeypatch.setattr(machine, "driver_release", lambda: older)
    with pytest.raises(MachineError, match="needs {}.{}. Upgrade the driver".format(*needed)):
        machine.require_driver_for_ptx(ARCHITECTURES[card])


def test_the_private_release_of_tritons_assembler():
    assert (12, 8) <= machine.assembler_release(ARCHITECTURES["sm_100"]) < (20, 0)


def test_missing_headers_of_python(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(MachineError, match=r"no Python.h.*python3-dev"):
        fail_to_launch()


@pytest.mark.parametrize("card", [90, "gfx942"])
def test_a_sound_machine_is_not_blamed(card, monkeypatch):
    monkeypatch.setattr(machine, "driver_release", lambda: (19, 0))
    with pytest.raises(LaunchError, match="Triton's own words"):
        fail_to_launch(card)
