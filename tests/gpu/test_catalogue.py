"""All nine checks on every ready-made layer. A worker puts its models on the GPU."""

import card
import pytest
from catalogue import CHECKED


@pytest.mark.parametrize("name", CHECKED)
def test_every_check_passes(name, checked, isolayer_workers):
    report = checked(CHECKED[name], shrinks=False)
    assert report.ok, str(report)
    for backend in {result.backend for result in report.results}:
        assert bool(isolayer_workers[backend].open().gpus) == (card.MODE == "real")
