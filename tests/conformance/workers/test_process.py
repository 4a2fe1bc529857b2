import sys

import pytest

from isolayer.conformance.workers import process
from isolayer.layers import Dense


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's mappings")
def test_a_worn_process_is_replaced_and_no_case_suffers(checked, isolayer_workers, monkeypatch):
    options = {"checks": ["values"], "examples": 1}
    results = checked(Dense(2, 2), ["jax"], **options).results
    before = isolayer_workers["jax"]._process
    monkeypatch.setattr(process, "_MOST_MAPPINGS", 0)
    monkeypatch.setattr(process, "_EXPERIMENTS_PER_POLL", 1)
    assert checked(Dense(2, 2), ["jax"], **options).results == results
    assert results[0].status == "passed"
    assert isolayer_workers["jax"]._process is not before
    assert before.poll() is not None
