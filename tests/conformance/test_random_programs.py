"""Programs composed from the op table: a few here, and thousands under `make fuzz`."""

from collections import Counter

import pytest
from programs import RECORDS, random_program, records_in


def judge(checked, number):
    spec, cases = random_program(number)
    options = {"checks": ["values", "gradients"], "seed": number, "examples": 0, "cases": cases}
    report = checked(spec, **options)
    is_sound = all(result.status not in ("failed", "not run") for result in report.results)
    return spec, report, None if is_sound else f"program {number}: {spec.steps}\n{report}"


@pytest.mark.parametrize("number", [0, 60, 1692])
def test_the_backends_agree(checked, number):
    spec, _, disagreement = judge(checked, number)
    assert 3 <= len(spec.steps) <= 10
    assert disagreement is None


@pytest.mark.fuzz
def test_thousands_agree_and_use_every_record(checked, request):
    numbers = range(*map(int, request.config.getoption("programs").split(":")))
    used, counts, failed = set(), Counter(), []
    for number in numbers:
        spec, report, disagreement = judge(checked, number)
        used |= records_in(spec) & set(RECORDS)  # einsum has an unlisted one for each arity
        for result in report.results[:2]:
            for kind in ("judged", "undecided", "undefined"):
                counts[result.check, kind] += getattr(result, kind)
        counts["programs with no judged value"] += not report.results[0].judged
        if number % 100 == 99:
            print(f"{number + 1}: {dict(counts)}", flush=True)
        if disagreement:
            failed.append(number)
            print(disagreement, flush=True)
    print(f"\n{len(numbers)} programs, {len(used)} of {len(RECORDS)} records: {dict(counts)}")
    assert not failed
    for check in ("values", "gradients") if len(numbers) >= 100 else ():
        assert counts[check, "undecided"] <= 0.05 * counts["values", "judged"]
    assert len(numbers) < 2000 or used == set(RECORDS)
