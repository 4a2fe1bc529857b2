import threading

import numpy as np
import pytest
import triton
import triton.language as tl
from launches import scheduled

from isolayer.kernels import Launch
from isolayer.kernels.machinery import tuning
from isolayer.kernels.machinery.bound import LaunchError


@triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16, 32, 64)], key=["width"])
@triton.jit
def copy(source, target, rows, width, BLOCK: tl.constexpr):
    pass


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The blocks that are timed. 16 is the fastest of those that fit on the card."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_CHOSEN", {})
    monkeypatch.setattr(tuning, "_seconds", lambda run: abs(run() - 20))
    return []


def chosen(timed, shape=(3, 5), card="a card", most=32, may_time=True):
    def prepare(schedule, arrays):
        assert threading.current_thread() is not threading.main_thread()
        assert [x.shape for x in arrays] == [shape]
        timed.append(block := schedule.steps[0].constants["BLOCK"])
        if block > most:
            raise LaunchError("out of shared memory")
        return lambda: block

    def launch(x, y):
        return Launch(copy, 1, dict(zip(["rows", "width"], x.shape, strict=True)))

    schedule = tuning.tuned(scheduled(launch, np.ones(shape)), card, prepare if may_time else None)
    [[step]] = schedule.choices
    return step.constants["BLOCK"]


def test_it_is_chosen_once_for_each_key_and_card(timed):
    assert (chosen(timed), timed) == (16, [8, 16, 32, 64])
    assert (chosen(timed, (9, 5)), len(timed)) == (16, 4)
    assert (chosen(timed, (3, 6)), len(timed)) == (16, 8)
    assert (chosen(timed, card="a small card", most=8), len(timed)) == (8, 12)


def test_another_process_reads_the_choice_unless_its_file_is_damaged(timed, tmp_path):
    chosen(timed)
    tuning._CHOSEN.clear()
    assert (chosen(timed), len(timed)) == (16, 4)
    tuning._CHOSEN.clear()
    [file] = tmp_path.glob("*/*.txt")
    file.write_text("7")
    assert (chosen(timed), len(timed)) == (16, 8)


def test_a_cache_that_cannot_be_written_costs_only_time(timed, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    assert [chosen(timed), chosen(timed), len(timed)] == [16, 16, 4]


def test_a_call_that_may_not_time_takes_the_first_and_leaves_the_choice_open(timed):
    assert [chosen(timed, may_time=False), chosen(timed)] == [8, 16]


def test_none_runs(timed):
    with pytest.raises(LaunchError, match="none of its configurations runs: out of shared memory"):
        chosen(timed, most=4)
