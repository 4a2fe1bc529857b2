"""Names each class of a spec for how it differs from the others: `Dense`, `DenseRelu`."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set

from isolayer.backends.codegen.syntax import is_name
from isolayer.backends.codegen.templates import Template
from isolayer.spec.passes.top_k import AFTER_OP
from isolayer.spec.structure import Structure, structure_of

_MOST_CHILDREN_NAMED, _LONGEST_WORD = 3, 32


def class_names(families: Sequence[Sequence[Template]], taken: Set[str]) -> list[str]:
    traits = [_shared_traits(members) for members in families]
    names = [members[0].draft.spec for members in families]
    for key in sorted({key: None for each in traits for key in each}, key=lambda key: key[0]):
        namesakes = defaultdict(list)
        for at, name in enumerate(names):
            namesakes[name].append(at)
        for name, group in namesakes.items():
            words = [traits[at].get(key, "") for at in group]
            if len({*words}) > 1 or (name in taken and key[0] >= _CHILDREN):
                for at, word in zip(group, words, strict=True):
                    names[at] += word
    used = set(taken)
    for at, name in enumerate(names):
        options = (f"{name}{'_' if name[-1].isdigit() else ''}{n}" for n in range(2, len(used) + 3))
        names[at] = name if name not in used else next(n for n in options if n not in used)
        used.add(names[at])
    return names


# What tells most comes first.
_OPTIONS, _METHODS, _CHILDREN, _PLACE, _NUMBERS, _INHERITED = range(6)


def _shared_traits(members: Sequence[Template]) -> dict[tuple[int, str], str]:
    first, *others = map(_all_traits, members)
    return {
        key: word
        for key, word in first.items()
        if all(each.get(key) == word for each in others)
        and is_name(f"A{word}")
        and len(word) <= _LONGEST_WORD
    }


def _own_traits(structure: Structure) -> dict[tuple[int, str], str]:
    traits = {(_OPTIONS, name): f"Without{_camel(name)}" for name in structure.absent}
    traits |= {(_OPTIONS, name): f"With{_camel(name)}" for name in structure.holders}
    for name, field in structure.arrays.items():
        if field.mask == f"{name}_mask":
            traits[_OPTIONS, name] = "Masked" if name == "weight" else f"Masked{_camel(name)}"
    if structure.tuning.scales or structure.tuning.frozen:
        traits[_OPTIONS, ":tuning"] = "Adapted" if structure.tuning.scales else "Frozen"
    for name, value in structure.statics.items():
        if value is True or isinstance(value, str) or callable(value):
            word = value if isinstance(value, str) else getattr(value, "__name__", name)
            traits[_OPTIONS, name] = _camel(name if word == "<lambda>" else word)
        elif isinstance(value, int | float | tuple) and value is not False and _is_stable(value):
            traits[_NUMBERS, name] = _camel(name) + "x".join(
                re.findall(r"[\d.]+", str(value))
            ).replace(".", "_")
    return traits


def _is_stable(value: object) -> bool:
    """A tuple of functions prints their addresses, which differ from one build to the next."""
    return " at 0x" not in str(value)


def _all_traits(template: Template) -> dict[tuple[int, str], str]:
    structure = structure_of(template.layer)
    traits = _own_traits(structure)
    # A container is often told by what it starts with.
    first = structure
    while first.children:
        first = structure_of(next(iter(first.children.values())))
        for (_, name), word in _own_traits(first).items():
            traits.setdefault((_INHERITED, name), word)
    for function in template.functions:
        if function.name.startswith(("_after_top", AFTER_OP)):
            traits[_METHODS, "top-k"] = "AfterTopK"
    specs = dict.fromkeys(type(child).__name__ for child in structure.children.values())
    if specs:
        traits[_CHILDREN, ""] = "Of" + "".join([*specs][:_MOST_CHILDREN_NAMED])
    held_as = [key for key in template.path.split(".")[-1:] if not key.isdigit()]
    traits[_PLACE, ""] = "".join(map(_camel, held_as))
    return traits


def _camel(text: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]+", text))
