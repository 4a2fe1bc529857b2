"""The whole catalogue, with all nine checks under many seeds; and models made of its layers."""

import itertools
from collections import Counter

import pytest
from catalogue import CHECKED
from stacks import random_stack

from isolayer.conformance.runner import run
from isolayer.conformance.settings import settings_of
from isolayer.conformance.workers.process import Workers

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
            # The large cases cost more than all the others.
            settings = settings_of(seed=seed, enlarges=seed == 0)
            report = run(name, CHECKED[name], settings, workers)
            own += counts_in(report)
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


def test_nor_do_stacks_of_its_layers(checked):
    own, alarms = Counter(), []
    for number in range(60):
        checks = ["values", "gradients", "roles", "sparsity"]
        report = checked(random_stack(number), checks=checks, seed=number, enlarges=number < 20)
        own += counts_in(report)
        if not report.ok:
            alarms.append(number)
            print(f"\nstack {number}:\n{report}", flush=True)
    print(f"\nThe stacks: {shown(own)}")
    assert not alarms


def counts_in(report):
    found = Counter()
    for result, kind in itertools.product(report.results, ("judged", "undecided")):
        found[result.check, kind] += getattr(result, kind)
    return found


def shown(counts):
    return ", ".join(f"{count} {kind} in {check}" for (check, kind), count in (+counts).items())
