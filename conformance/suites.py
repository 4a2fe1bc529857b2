"""`suite`: one line that makes a pytest test of each layer, check and backend."""

from collections.abc import Callable, Mapping
from typing import Any

from isolayer.backends.registry import generated_backends
from isolayer.conformance.reports.report import CHECKS
from isolayer.spec import Layer, SpecError


def suite(specs: Layer | Mapping[str, Layer], **options: Any) -> Callable[..., None]:
    """A test, to assign to a name that starts with `test`. It takes the keywords of `check`."""
    import pytest

    named = {type(specs).__name__: specs} if isinstance(specs, Layer) else specs
    if not isinstance(named, Mapping) or not named:
        raise SpecError(f"suite got {specs!r}. Give a spec, or a dict of them by name.")

    def listed(option: str) -> list[str]:
        given = options.get(option) or ()
        return [given] if isinstance(given, str) else list(given)

    backends = list(dict.fromkeys(listed("backends") + listed("against")))

    @pytest.mark.parametrize(
        ("layer", "check", "backend"),
        [
            # pytest-xdist keeps a group in one process, with `--dist loadgroup`.
            pytest.param(layer, check, backend, marks=pytest.mark.xdist_group(layer))
            for layer in named
            for check in listed("checks") or CHECKS
            for backend in backends or [backend.name for backend in generated_backends()]
        ],
    )
    def test(request: Any, isolayer_judge: Any, layer: str, check: str, backend: str) -> None:
        isolayer_judge(request.node, named[layer], options)

    return test
