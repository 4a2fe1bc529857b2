import pytest

from isolayer.backends import fast_ops


@pytest.fixture
def first_use(monkeypatch):
    """Forgets which kernels have been tried, and what that found."""
    monkeypatch.setattr(fast_ops, "_FAILURES", {})
    monkeypatch.setattr(fast_ops, "_WARNED", set())


@pytest.fixture
def routes(monkeypatch):
    """Lists the route of each kernel that really runs on the host."""
    from isolayer.kernels import interpreter
    from isolayer.kernels.keep_top_k import cpu

    taken = []
    for module, name, route in ((cpu, "run", "cpu"), (interpreter, "interpret", "interpret")):

        def logged(*arguments, _real=getattr(module, name), _route=route, **keywords):
            taken.append(_route)
            return _real(*arguments, **keywords)

        monkeypatch.setattr(module, name, logged)
    return taken
