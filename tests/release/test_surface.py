"""The public names, their signatures and the commands may only grow."""

import pytest

from .releases import RELEASES, each_release
from .surface import MODULES, breaks, commands, names_of

RELEASED = {"f": "(a, b=1, *, c='x')", "CONSTANT": "", "run --seed": "Store 1 int"}


def test_a_release_is_pinned():
    assert RELEASES
    assert all(release.surface.keys() <= {*MODULES, "commands"} for release in RELEASES)


@each_release
@pytest.mark.parametrize("module", MODULES)
def test_every_released_call_is_still_accepted(release, module):
    if framework := MODULES[module]:
        pytest.importorskip(framework)
    assert breaks(release.surface.get(module, {}), names_of(module)) == []


@each_release
def test_every_released_command_line_is_still_accepted(release):
    assert breaks(release.surface["commands"], commands()) == []


def test_a_removed_name_is_a_break():
    assert breaks(RELEASED, {}) == ["f is gone", "CONSTANT is gone", "run --seed is gone"]


@pytest.mark.parametrize(
    ("name", "entry", "problem"),
    [
        ("f", "(z, b=1, *, c='x')", "a was removed, renamed or moved"),
        ("f", "(a, b=1, *, z='x')", "c was removed, renamed or moved"),
        ("f", "(a, c='x', b=1)", "b was removed, renamed or moved"),
        ("f", "(a, new=0, b=1, *, c='x')", "b was removed, renamed or moved"),
        ("f", "(a, *, b=1, c='x')", "b was removed, renamed or moved"),
        ("f", "(a, /, b=1, *, c='x')", "a was removed, renamed or moved"),
        ("f", "(a, b=2, *, c='x')", "b has lost its default 1"),
        ("f", "(a, b=True, *, c='x')", "b has lost its default 1"),
        ("f", "(a, b=1, *, c)", "c has lost its default 'x'"),
        ("f", "(a, b=1, *, c='x', new)", "new is new and has no default"),
        ("f", "", "f was"),
        ("run --seed", "Append 1 int", "run --seed was"),
    ],
)
def test_a_change_that_a_caller_could_notice_is_a_break(name, entry, problem):
    assert problem in breaks(RELEASED, RELEASED | {name: entry})[0]


@pytest.mark.parametrize("signature", ["(**options)", "(*arrays)", "(new=0, *arrays, **options)"])
def test_losing_or_shifting_variadic_parameters_is_a_break(signature):
    assert breaks({"f": "(*arrays, **options)"}, {"f": signature})


@pytest.mark.parametrize(
    "signature",
    ["(a, b=1, new=0, *, c='x')", "(a=0, b=1, c='x')", "(a, b=1, *more, new=0, c='x', **others)"],
)
def test_growth_is_no_break(signature):
    assert breaks(RELEASED, RELEASED | {"f": signature, "g": "(x)"}) == []
