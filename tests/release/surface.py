"""Lists the public names and commands as text, and says how one list breaks another.

An entry is a signature in brackets, "" for a name that only has to exist, or any other text, which
has to stay as it is.
"""

import argparse
import ast
import dataclasses
import dis
import importlib
import inspect
from inspect import Parameter

from isolayer.cli.commands import _parser
from isolayer.spec import Layer, Tensor
from isolayer.spec.methods import Method

# Each module, and the framework that it imports.
MODULES = {
    "isolayer": None,
    "isolayer.spec": None,
    "isolayer.spec.init": None,
    "isolayer.spec.ops": None,
    "isolayer.spec.ops.random": None,
    "isolayer.layers": None,
    "isolayer.kernels": None,
    "isolayer.backends": None,
    "isolayer.conformance": None,
    "isolayer.cli": None,
    "isolayer.backends.numpy.runtime": None,
    "isolayer.backends.torch.runtime": "torch",
    "isolayer.backends.jax.runtime": "jax",
    "isolayer.backends.tensorflow.runtime": "tensorflow",
}
# Users get these from isolayer, and could make them only from private parts.
_NOT_CONSTRUCTED = {"Buffer", "Layer", "Report", "Tensor", "Trainable"}
# Of a tensor: the tracer's own methods, and those that only raise.
_NOT_FOR_USERS = {
    *("__init__", "handle", "item", "numpy", "tolist"),
    *("__array__", "__array_function__", "__bool__", "__float__", "__index__", "__int__"),
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Source(str):
    """A default, which a signature prints as it stands."""

    __repr__ = str.__str__


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("isolayer.")


def _default_source(value):
    if value is dataclasses.MISSING:
        return "MISSING"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__.replace("<lambda>", "LAMBDA")
    return repr(value)


def _signature(function, skipped=0):
    """Without annotations, and with defaults that read the same in every version of Python."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[skipped:]:
        default = made.get(each.name, each.default)
        default = default if default is Parameter.empty else _Source(_default_source(default))
        parameters.append(Parameter(each.name, each.kind, default=default))
    return str(inspect.Signature(parameters))


def _assigned_attributes(cls):
    constructor = vars(cls).get("__init__")
    if cls is Tensor or not inspect.isfunction(constructor):  # a tensor's are the tracer's own
        return []
    return [x.argval for x in dis.get_instructions(constructor) if x.opname == "STORE_ATTR"]


def _members(cls):
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        if base is Layer and cls is not Layer:
            continue  # listed once
        named = [*_assigned_attributes(base), *inspect.get_annotations(base)]
        found |= dict.fromkeys(named) | dict(vars(base))
    for name, member in found.items():
        member = member.function if isinstance(member, Method) else member
        if cls is Tensor and name in _NOT_FOR_USERS:
            continue
        if name.startswith("_") and name != "__call__":
            # Python decides how an operator is called, so only its name matters.
            if cls is Tensor and inspect.isfunction(member) and name.startswith("__"):
                yield name, ""
        elif isinstance(member, staticmethod | classmethod):
            yield name, _signature(getattr(cls, name))
        else:
            yield name, _signature(member, skipped=1) if inspect.isfunction(member) else ""


def _class_entries(name, cls):
    is_error = issubclass(cls, BaseException)
    is_constructed = not is_error and name not in _NOT_CONSTRUCTED
    yield name, _signature(cls) if is_constructed else ""
    for base in cls.__mro__[1:-1] if is_error else ():
        yield f"{name} is a {base.__name__}", ""
    if name != "Layer" and issubclass(cls, Layer):
        yield f"{name} is a Layer", ""
    for member, entry in _members(cls):
        yield f"{name}.{member}", entry


def names_of(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        thing = getattr(module, name)
        if not callable(thing) or not _is_ours(inspect.unwrap(thing)):
            found[name] = ""  # another package's signature changes with its version
        elif inspect.isclass(thing):
            found.update(_class_entries(name, thing))
        else:
            found[name] = _signature(thing)
    return dict(sorted(found.items()))


def _command_entries(command, parser):
    """A command reads as a function, whose keywords are its flags."""
    arguments, flags = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _command_entries(f"{command} {name}", subparser)
            continue
        if isinstance(action, argparse._HelpAction):
            yield from ((f"{command} {spelling}", "") for spelling in action.option_strings)
            continue
        default = Parameter.empty if action.required else _Source(repr(action.default))
        if action.option_strings:
            name = action.option_strings[-1].lstrip("-").replace("-", "_")
            flags.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        else:
            arguments.append(Parameter(action.dest, Parameter.POSITIONAL_ONLY, default=default))
        kind = type(action).__name__.strip("_").removesuffix("Action")
        count = 1 if action.nargs is None else action.nargs
        values = action.choices or getattr(action.type, "__name__", "str")
        for spelling in action.option_strings or [f"argument {len(arguments)}"]:
            yield f"{command} {spelling}", f"{kind} {count} {values}" if count else kind
    yield command, str(inspect.Signature(arguments + flags))


def commands():
    return dict(sorted(_command_entries("isolayer", _parser())))


def _parameters(signature):
    given = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [(x, Parameter.POSITIONAL_ONLY) for x in given.posonlyargs]
    positional += [(x, Parameter.POSITIONAL_OR_KEYWORD) for x in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    found += [(given.vararg, Parameter.VAR_POSITIONAL, None)]
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    found += [(x, Parameter.KEYWORD_ONLY, default) for x, default in keywords]
    found += [(given.kwarg, Parameter.VAR_KEYWORD, None)]
    return [
        Parameter(x.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for x, kind, default in found
        if x
    ]


def _successor(old, position, parameters):
    """The parameter that now gets what `old` got, however that was passed."""
    here = parameters[position : position + 1]
    if old.kind is Parameter.POSITIONAL_ONLY:
        fitting = [new for new in here if new.kind in _POSITIONAL]
    elif old.kind is Parameter.POSITIONAL_OR_KEYWORD:
        fitting = [new for new in here if (new.name, new.kind) == (old.name, old.kind)]
    elif old.kind is Parameter.KEYWORD_ONLY:
        kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        fitting = [new for new in parameters if new.name == old.name and new.kind in kinds]
    else:
        candidates = here if old.kind is Parameter.VAR_POSITIONAL else parameters
        fitting = [new for new in candidates if new.kind is old.kind]
    return fitting[0] if fitting else None


def _signature_breaks(released, current):
    parameters, continued = _parameters(current), set()
    for position, old in enumerate(_parameters(released)):
        if (new := _successor(old, position, parameters)) is None:
            yield f"{old.name} was removed, renamed or moved"
            continue
        continued.add(new.name)
        if old.default not in (Parameter.empty, new.default):
            yield f"{old.name} has lost its default {old.default}"
    for new in parameters:
        if new.name not in continued and new.default is new.empty and new.kind not in _VARIADIC:
            yield f"{new.name} is new and has no default"


def breaks(released, current):
    """Each way in which `current` refuses or misreads what `released` accepted."""
    found = []
    for name, entry in released.items():
        if name not in current:
            found.append(f"{name} is gone")
        elif entry.startswith("(") and current[name].startswith("("):
            found += [f"{name}: {problem}" for problem in _signature_breaks(entry, current[name])]
        elif entry and entry != current[name]:
            found.append(f"{name} was {entry!r}, and is {current[name]!r}")
    return found
