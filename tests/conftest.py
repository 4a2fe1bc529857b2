import os
from pathlib import Path
from unittest import mock

import card
import pytest
from installed import FRAMEWORKS, MISSING, needs, needs_a_framework

from isolayer.backends.registry import Backend, all_backends
from isolayer.backends.runtime import dispatch
from isolayer.conformance.runner import run
from isolayer.conformance.settings import settings_of

QUICK_XLA = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"

_NEEDED = {name: {backend.package} for name, backend in all_backends().items()}
_NEEDED["keras"].add("tensorflow")  # which its tests run on
collect_ignore = [f"backends/{name}" for name, packages in _NEEDED.items() if packages & MISSING]
collect_ignore += ["importers"] if "torch" in MISSING else []


def pytest_addoption(parser):
    parser.addoption("--quick-xla", action="store_true", help="compile JAX's code in half the time")
    parser.addoption("--programs", default="0:2000", help="FIRST:END of the random programs")
    parser.addoption("--gpu", choices=["real", "rehearsal"], help="as `make gpu` runs them")


def pytest_configure(config):
    card.MODE = config.getoption("gpu")


def pytest_ignore_collect(collection_path):
    return True if collection_path == Path(__file__).with_name("gpu") and not card.MODE else None


@pytest.fixture(scope="module", autouse=True)
def _prepares_the_card(request):
    """The conformance workers prepare their own frameworks, so their tests start none here."""
    if card.MODE and "checked" not in request.fixturenames:
        for backend in set(FRAMEWORKS) - MISSING:
            card.prepare(backend)


def pytest_collection(session):
    runs_tests = not session.config.pluginmanager.has_plugin("dsession")
    if session.config.getoption("quick_xla") and runs_tests and "jax" not in MISSING:
        import jax

        # JAX reads the flags once. TensorFlow's XLA would abort on them, so they do not stay.
        with mock.patch.dict(os.environ, XLA_FLAGS=QUICK_XLA):
            jax.jit(abs)(-1)


@pytest.fixture(scope="session", autouse=True)
def _skips_a_missing_backend():
    def require_installed(backend, real=Backend.require_installed):
        needs(*_NEEDED[backend.name])
        real(backend)

    with mock.patch.object(Backend, "require_installed", require_installed):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Examples and generated files import their framework themselves."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        needs(error.name.partition(".")[0] if error.name else None)
        raise


@pytest.fixture
def first_use(monkeypatch):
    """Forgets which kernels have been tried, and what that found."""
    monkeypatch.setattr(dispatch, "_FAILURES", {})
    monkeypatch.setattr(dispatch, "_WARNED", set())


@pytest.fixture
def routes(monkeypatch):
    """Lists the route of each kernel that really runs on the host."""
    taken = []

    def logged(op, route, *details, real=dispatch.Dispatcher.run_on_host, **options):
        taken.append(route)
        real(op, route, *details, **options)

    monkeypatch.setattr(dispatch.Dispatcher, "run_on_host", logged)
    return taken


@pytest.fixture(scope="session")
def checked(isolayer_workers):
    """`check`, with processes that last for all the tests."""

    def check(spec, backends=None, **options):
        needs_a_framework()
        return run(type(spec).__name__, spec, settings_of(backends, **options), isolayer_workers)

    return check
