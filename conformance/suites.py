"""`suite`: one line that makes a pytest test of each layer, check and backend."""

from collections.abc import Callable, Mapping
from typing import Any

from isolayer.backends.registry import generated_backends
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.settings import listed
from isolayer.spec import Layer, SpecError


def suite(specs: Layer | Mapping[str, Layer], **options: Any) -> Callable[..., None]:
    """A pytest test for each spec, check and backend. It takes the keywords of `check`.

    Assign it to a name that starts with `test`, in a file that pytest collects:

    >>> from isolayer.conformance import suite
    >>> from isolayer.layers import Dense, LayerNorm
    >>> test_layers = suite({"dense": Dense(4, 3), "norm": LayerNorm(4)}, backends=["torch"])
    >>> len(test_layers.pytestmark[0].args[1])  # nine checks of each layer
    18
    """
    import pytest

    named = {type(specs).__name__: specs} if isinstance(specs, Layer) else specs
    if not isinstance(named, Mapping) or not named:
        raise SpecError(f"suite got {specs!r}. Give a spec, or a dict of them by name.")
    checks = listed(options.get("checks") or CHECKS)
    backends = listed(
        [*listed(options.get("backends") or ()), *listed(options.get("against") or ())]
    )

    @pytest.mark.parametrize(
        ("layer", "check", "backend"),
        [
            # pytest-xdist keeps a group in one process, with `--dist loadgroup`.
            pytest.param(layer, check, backend, marks=pytest.mark.xdist_group(layer))
            for layer in named
            for check in checks
            for backend in backends or [backend.name for backend in generated_backends()]
        ],
    )
    def test(
        request: pytest.FixtureRequest,
        isolayer_judge: Callable[..., None],
        layer: str,
        check: str,
        backend: str,
    ) -> None:
        isolayer_judge(request.node, named[layer], options)

    return test
