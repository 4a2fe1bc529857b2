"""Modules that have moved since a release. Users' pickles still name them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old name, and the module that now holds what a pickle could name in it.
MOVED = {
    "backends.building": "backends.runtime.setup",
    "backends.checkpoints.restoring": "backends.checkpoints.loader",
    "backends.checkpoints.saving": "backends.checkpoints.writer",
    "backends.explaining": "backends.live.gradient_report",
    "backends.fast_ops": "backends.runtime.dispatch",
    "backends.loading": "backends.runtime.recipes",
    "backends.models": "backends",
    "backends.pruning": "backends.live.pruning",
    "backends.results": "backends.runtime.recipes",
    "backends.wrapping": "backends.wrappers",
    "conformance.pictures": "conformance.reports.pictures",
    "conformance.ports": "conformance.workers.ports",
    "conformance.report": "conformance.reports.report",
    "conformance.trials": "conformance.cases.trials",
    "spec.dtypes": "spec.ir.dtypes",
    "spec.graph": "spec.ir.graph",
    "spec.ops.activations": "spec.ops.nn.activations",
    "spec.ops.arithmetic": "spec.ops.elementwise.arithmetic",
    "spec.ops.attending": "spec.ops.nn.attention",
    "spec.ops.bitwise": "spec.ops.elementwise.bitwise",
    "spec.ops.contraction": "spec.ops.contractions",
    "spec.ops.convolution": "spec.ops.nn.convolution",
    "spec.ops.fusing": "spec.ops.fused_ops",
    "spec.ops.gathering": "spec.ops.indexing",
    "spec.ops.gradients": "spec.ops.custom_gradients",
    "spec.ops.joining": "spec.ops",
    "spec.ops.logic": "spec.ops.elementwise.logic",
    "spec.ops.looping": "spec.ops.control_flow",
    "spec.ops.neighbors": "spec.ops.nn.neighbors",
    "spec.ops.normalization": "spec.ops.nn.normalization",
    "spec.ops.ordering": "spec.ops.sorting",
    "spec.ops.piecewise": "spec.ops.elementwise.piecewise",
    "spec.ops.pooling": "spec.ops.nn.pooling",
    "spec.ops.probabilities": "spec.ops.nn.probabilities",
    "spec.ops.products": "spec.ops.linalg",
    "spec.ops.reductions": "spec.ops.statistical",
    "spec.ops.scattering": "spec.ops.scatters",
    "spec.ops.shaping": "spec.ops.manipulation",
    "spec.ops.slicing": "spec.ops.slices",
    "spec.ops.sparse": "spec.ops.nn.sparse",
    "spec.ops.splines": "spec.ops.nn.splines",
    "spec.ops.statistics": "spec.ops.spreads",
    "spec.ops.transcendental": "spec.ops.elementwise.transcendental",
    "spec.patterns": "spec.ir.patterns",
    "spec.shapes": "spec.ir.shapes",
    "spec.sizes": "spec.ir.sizes",
}


class _Finder:
    """Python asks this last, so a module that exists always wins."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        is_moved = root == "isolayer" and rest in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("isolayer.")]
        sys.modules[module.__name__] = importlib.import_module(f"isolayer.{new}")


def install() -> None:
    sys.meta_path.append(_Finder())
