"""The pytest plugin: it runs the tests that `suite` makes, with one start of each framework."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest

from isolayer.backends.registry import find_native_backend, install_command
from isolayer.conformance.reports.report import Report
from isolayer.conformance.reports.results import PASSED, TOO_FEW
from isolayer.conformance.runner import run
from isolayer.conformance.settings import Settings, settings_of
from isolayer.conformance.workers.process import Workers
from isolayer.spec import Layer


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("isolayer")
    group.addoption("--isolayer-seed", type=int, metavar="N", help="draw other cases")
    group.addoption("--isolayer-deep", action="store_true", help="more cases, and slow compilers")


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("xdist"):
        config.addinivalue_line("markers", "xdist_group(name): used if pytest-xdist is installed")


@pytest.fixture(scope="session")
def isolayer_workers() -> Iterator[Workers]:
    with Workers() as workers:
        yield workers


@pytest.fixture(scope="session")
def isolayer_judge(
    request: pytest.FixtureRequest, isolayer_workers: Workers
) -> Callable[[pytest.Function, Layer, Mapping[str, object]], None]:
    reports: dict[object, Report] = {}

    def key(test: pytest.Function) -> object:
        return test.function, test.callspec.params.get("layer")

    def judge(item: pytest.Function, spec: Layer, options: Mapping[str, object]) -> None:
        own: dict[str, Any] = item.callspec.params
        if not find_native_backend(own["backend"]).is_installed:
            pytest.skip(f"not run: {install_command(own['backend'])}")
        if key(item) not in reports:
            # One run serves all of this layer's tests that were selected.
            tests = [
                x
                for x in request.session.items
                if isinstance(x, pytest.Function) and hasattr(x, "callspec")
            ]
            chosen = [test.callspec.params for test in tests if key(test) == key(item)]
            settings = _settings(request.config, chosen, options)
            reports[key(item)] = run(own["layer"], spec, settings, isolayer_workers)
        _conclude(reports[key(item)], own["check"], own["backend"])

    return judge


def _settings(
    config: pytest.Config, chosen: list[dict[str, Any]], options: Mapping[str, Any]
) -> Settings:
    backends = [x["backend"] for x in chosen if find_native_backend(x["backend"]).is_installed]
    ports = {
        name: port for name, port in (options.get("against") or {}).items() if name in backends
    }
    changes: dict[str, Any] = {"backends": backends, "against": ports}
    changes["checks"] = [x["check"] for x in chosen]
    if config.getoption("isolayer_seed") is not None:
        changes["seed"] = config.getoption("isolayer_seed")
    if config.getoption("isolayer_deep"):
        changes["deep"] = True
    return settings_of(**{**options, **changes})


def _conclude(found: Report, check: str, backend: str) -> None:
    [result] = [r for r in found.results if (r.check, r.backend) == (check, backend)]
    failures = [f for f in found.failures if (f.check, f.backend) == (check, backend)]
    notes = "".join(f"\n{note}" for note in result.notes)
    if failures:
        text = "\n".join(map(str, failures))
        pytest.fail(f"{text}\n\nThe first, with seed {found.seed}:\n{failures[0].script}", False)
    if result.status == TOO_FEW:
        counts = (
            f"{result.judged} judged, {result.undecided} undecided, {result.undefined} undefined"
        )
        hint = " Narrow the inputs with domains=." if result.undecided or result.undefined else ""
        pytest.fail(f"too few cases: {counts}.{hint}{notes}", False)
    if found._tallies[backend][check].obstacle:
        pytest.fail(f"{backend} could not run:{notes}", False)
    if result.status != PASSED:
        pytest.skip(result.status + notes)
