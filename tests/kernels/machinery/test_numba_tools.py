"""The cache of the CPU kernels. These also fail when Numba's private names for it change."""

import importlib
import sys

import pytest

SOURCE = """
from isolayer.kernels.machinery.numba_tools import compiled

@compiled
def twice(x):
    return 2 * x
"""


@pytest.fixture
def twice(tmp_path, monkeypatch):
    """Calls the function as a new process would, and says whether the cache served it."""
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def call():
        function = importlib.reload(importlib.import_module("doubling")).twice
        assert function(4) == 8
        return bool(function.stats.cache_hits)

    yield call
    del sys.modules["doubling"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: b"\0" * 99])
def test_a_damaged_cache_is_replaced(twice, tmp_path, suffix, damage):
    assert [twice(), twice()] == [False, True]
    [file] = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [twice(), twice()] == [False, True]


def test_a_cache_that_cannot_be_written_is_done_without(twice, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
    assert [twice(), twice()] == [False, False]
