"""The methods that have been traced so far: their names, and their reuse by twins."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from isolayer.spec.ir.graph import Draw, Node, Program, TracedMethod
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Parameter
from isolayer.spec.ops.nn.sparse import KEEP_TOP_K
from isolayer.spec.passes.accumulators import sums_in
from isolayer.spec.passes.queries import is_apply, stores_of
from isolayer.spec.structure import first_paths

# What a caller passes to a method without @shaped. None for a method's own parameters.
Signature: TypeAlias = tuple[Parameter, ...] | None


class _Use(NamedTuple):
    """A method that was asked for, and what the table gave."""

    layer: Layer
    method: str
    signature: Signature
    traced: TracedMethod


class Mark(NamedTuple):
    signatures: int
    uses: int


class MethodTable:
    """Fills a program's `methods`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._signatures: dict[tuple[Layer, str], Signature] = {}
        self._uses: list[_Use] = []  # by the method that is being traced
        self._reusable: dict[tuple[int, str], list[_Use]] = {}  # by twin and method
        self._uses_of: dict[TracedMethod, list[_Use]] = {}  # for those that are reusable
        self._sharing: set[tuple[Layer, Layer]] = set()  # each with the twin that was traced

    def name_for(self, layer: Layer, method: str, signature: Signature) -> str:
        """`forward` for the first signature, and then `_forward_2` and so on."""
        names = itertools.chain([method], (f"_{method}_{n}" for n in itertools.count(2)))
        return next(n for n in names if self._signatures.get((layer, n), signature) == signature)

    def find(
        self, layer: Layer, method: str, signature: Signature, trace: Callable[[str], TracedMethod]
    ) -> TracedMethod:
        """The layer's own method, or a twin's, or else what `trace` gives for its name."""
        name = self.name_for(layer, method, signature)
        methods, outer = self._program.methods[layer], self._uses
        if name not in methods and not self._reuse(layer, method, signature):
            self._signatures[layer, name], self._uses = signature, []
            try:
                methods[name] = trace(name)
                self._offer(_Use(layer, method, signature, methods[name]))
            finally:
                self._uses = outer
        outer.append(_Use(layer, method, signature, methods[name]))
        return methods[name]

    def mark(self) -> Mark:
        return Mark(len(self._signatures), len(self._uses))

    def forget_after(self, mark: Mark) -> None:
        """Drops the methods that an abandoned attempt traced."""
        del self._uses[mark.uses :]
        while len(self._signatures) > mark.signatures:
            (layer, name), _ = self._signatures.popitem()
            self._program.methods[layer].pop(name, None)

    def has_shared_unlike_buffers(self) -> bool:
        """How a buffer is read depends on what assigns it, and twins may differ in that."""
        stores = defaultdict(set)
        for layer, store in stores_of(self._program):
            stores[layer].add(store)
        return bool(stores) and any(
            stores[own] != stores[other]
            for layer, twin in self._sharing
            for own, other in zip(first_paths(layer), first_paths(twin), strict=True)
        )

    def _offer(self, use: _Use) -> None:
        """Keeps a new method for the layer's twins, unless a pass would treat each apart."""
        nodes = (node for graph in use.traced.graphs.values() for node in graph.all_nodes())
        if (
            use.layer in self._program.twins
            and all(inner.traced in self._uses_of for inner in self._uses)
            and not any(_is_particular(node, use.layer) for node in nodes)
            and not any(found for graph in use.traced.graphs.values() for found in sums_in(graph))
        ):
            self._uses_of[use.traced] = [*{(u.layer, u.traced): u for u in self._uses}.values()]
            self._reusable.setdefault((self._program.twins[use.layer], use.method), []).append(use)

    def _reuse(self, layer: Layer, method: str, signature: Signature) -> bool:
        earlier = self.mark()
        for use in self._reusable.get((self._program.twins.get(layer, -1), method), ()):
            if use.signature == signature and self._adopt(layer, use):
                return True
            self.forget_after(earlier)
        return False

    def _adopt(self, layer: Layer, use: _Use) -> bool:
        """Also gives its descendants what that calls. False if a name is already taken there."""
        name, methods = use.traced.name, self._program.methods[layer]
        if self.name_for(layer, use.method, use.signature) != name:
            return False
        if name in methods:
            return True
        assert use.traced.layer
        self._signatures[layer, name] = use.signature
        self._sharing.add((layer, use.traced.layer))
        if uses := self._uses_of[use.traced]:
            own = dict(zip(first_paths(use.traced.layer), first_paths(layer), strict=True))
            if not all(self._adopt(own[inner.layer], inner) for inner in uses):
                return False
        methods[name] = use.traced
        return True


def _is_particular(node: Node, layer: Layer) -> bool:
    """Whether some layer is changed for this node: by a stream or a method."""
    if isinstance(node, Draw):
        return node.layer is not layer
    return is_apply(node, KEEP_TOP_K)
