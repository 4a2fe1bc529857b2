import numpy as np
import pytest

from isolayer.cli.bench import memory


def test_memory_that_is_freed_inside_the_call_counts():
    found = memory.growth(lambda: np.ones(50_000_000, np.uint8).sum())
    if found is None:
        pytest.skip("this system cannot reset a process's peak")
    assert 45e6 < found < 60e6


def test_there_is_no_figure_where_the_system_cannot_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS", tmp_path / "missing")
    calls = []
    assert (memory.growth(lambda: calls.append(1)), calls) == (None, [1])
