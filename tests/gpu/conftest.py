import card
import pytest
from pretend_gpu import interpret_launches


@pytest.fixture
def gpu_route(monkeypatch):
    """In a rehearsal, the bridges take their GPU route and the interpreter does the launches."""
    if card.MODE == "rehearsal":
        interpret_launches(monkeypatch)
