"""Which drafts were one class in release 0.1, since Keras's files hold that release's names.

It wrote some calls out in the caller: a second version of `forward`, and one that leaves arguments
at their defaults. Their code told the callers apart, and not the layers that now have it.
Nor did it give a layer a method for a `keep_top_k` before it.
"""

import re
from collections.abc import Hashable, Mapping

from isolayer.backends.codegen.classes import Draft
from isolayer.spec.ir.graph import Call, Program, TracedMethod
from isolayer.spec.ir.signatures import has_only_tensors
from isolayer.spec.layer import Layer
from isolayer.spec.passes.top_k import AFTER_OP
from isolayer.spec.structure import first_paths, methods_of

_FUNCTION = re.compile(r"^def (\w+).*(?:\n .*)*", re.MULTILINE)
_CONSTANT = re.compile(r"\n +(self\._constant_\d+) = .*")


class ReleasedClasses:
    def __init__(self) -> None:
        self.of_drafts: list[int] = []
        self.specs: list[str] = []  # for each class
        self._classes: dict[Hashable, int] = {}
        self._codes: dict[Hashable, int] = {}
        self._methods: list[dict[str, int]] = []  # for each draft, the numbers of their code

    def add(
        self, draft: Draft, layer: Layer, program: Program, drafts: Mapping[Layer, int]
    ) -> None:
        """Takes the next draft. `drafts` has the numbers of the layer's descendants."""
        text = re.sub(r"__draft_(\d+)__", self._class_for, draft.functions)
        functions = {found[1]: found[0] for found in _FUNCTION.finditer(text)}
        constants = {found[1]: found[0] for found in _CONSTANT.finditer(functions["__init__"])}
        methods, codes = program.methods[layer], {}
        for name, method in methods.items():
            used = map(constants.get, re.findall(r"self\._constant_\d+", functions[name]))
            called = (
                self._methods[drafts[x]][key] for x, key in _written_out_in(method, layer, program)
            )
            code = functions[name].partition("(")[2], *used, *called
            codes[name] = self._codes.setdefault(code, len(self._codes))
        released = (name for name in methods if not name.startswith(AFTER_OP))
        own = (codes[name] for name in released if name not in _written_out(layer, program))
        key = draft._replace(functions=_CONSTANT.sub("", functions["__init__"])), *own
        if key not in self._classes:
            self._classes[key] = len(self.specs)
            self.specs.append(draft.spec)
        self.of_drafts.append(self._classes[key])
        self._methods.append(codes)

    def _class_for(self, draft: re.Match[str]) -> str:
        at = int(draft[1])  # a spec's own text may look like such a name
        return f"__class_{self.of_drafts[at]}__" if at < len(self.of_drafts) else draft[0]


def _written_out(layer: Layer, program: Program) -> list[str]:
    """Each version of a `forward` without @shaped, but the first that takes every argument."""
    declared = methods_of(layer).get("forward")
    if declared is None or declared.shapes is not None:
        return []
    versions = [x for x in program.methods[layer].values() if x.is_overload or x.name == "forward"]
    count = len(declared.signature.parameters)
    flat = (each for each in versions if has_only_tensors(each.parameters))
    kept = next((each for each in flat if len(each.parameters) == count), None)
    return [each.name for each in versions if each is not kept]


def _written_out_in(
    method: TracedMethod, layer: Layer, program: Program
) -> list[tuple[Layer, str]]:
    """The descendants' methods that it calls, and that the release wrote out in it."""
    nodes = (node for graph in method.graphs.values() for node in graph.all_nodes())
    # It may have been traced on a twin.
    own = dict(zip(first_paths(method.layer or layer), first_paths(layer), strict=True))
    calls = ((own[node.layer], node.method.name) for node in nodes if isinstance(node, Call))
    return [(x, name) for x, name in calls if x is not layer and name in _written_out(x, program)]
