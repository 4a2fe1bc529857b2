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

    def log(module, name, route):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: taken.append(route) or real(*a, **k))

    log(cpu, "run", "cpu")
    log(interpreter, "interpret", "interpret")
    return taken
