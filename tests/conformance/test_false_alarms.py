"""The whole catalogue, with all nine checks, under many seeds."""

from collections import Counter

import pytest
from catalogue import CHECKED

from isolayer.conformance.running import run
from isolayer.conformance.settings import settings_of
from isolayer.conformance.worker import Workers

pytestmark = pytest.mark.fuzz


@pytest.fixture(scope="module")
def counts():
    """Of cases, by check and kind, over all layers and backends."""
    return Counter()


@pytest.mark.parametrize("name", CHECKED)
def test_twenty_seeds_raise_no_alarm(name, counts):
    own, alarms = Counter(), []
    # Processes of its own, which keep what they compile from seed to seed and then free it.
    with Workers() as workers:
        for seed in range(20):
            report = run(name, CHECKED[name], settings_of(seed=seed), workers)
            for result in report.results:
                for kind in ("judged", "undecided"):
                    own[result.check, kind] += getattr(result, kind)
            if not report.ok:
                alarms.append(seed)
                print(f"\n{name}, seed {seed}:\n{report}", flush=True)
    counts.update(own)
    print(f"\n{name}: {shown(own)}", flush=True)
    assert not alarms


def test_few_cases_were_undecided(counts):
    print(f"\nThe catalogue: {shown(counts)}")
    for check in ("values", "gradients"):
        assert counts[check, "undecided"] < 0.05 * counts[check, "judged"]


def shown(counts):
    return ", ".join(f"{count} {kind} in {check}" for (check, kind), count in (+counts).items())
