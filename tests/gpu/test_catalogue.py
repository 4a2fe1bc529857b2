"""All nine checks on every ready-made layer. A worker puts its models on the GPU."""

import itertools

import card
import pytest
from catalogue import CHECKED, HARD

# pytest-xdist deals tests out in pairs, so each slow one starts at once beside a quick one.
_PAIRS = itertools.zip_longest(HARD, (name for name in CHECKED if name not in HARD))


@pytest.mark.parametrize("name", [name for pair in _PAIRS for name in pair if name])
def test_every_check_passes(name, checked, isolayer_workers):
    report = checked(CHECKED[name], shrinks=False, enlarges=False)
    assert report.ok, str(report)
    for backend in {result.backend for result in report.results}:
        assert bool(isolayer_workers[backend].open().gpus) == (card.MODE == "real")
