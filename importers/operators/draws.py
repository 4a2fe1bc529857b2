"""Operators that draw, and the one outcome that verification gives each."""

import math
from typing import Any

import torch

from isolayer.importers import private
from isolayer.importers.operands import Use
from isolayer.importers.operators.table import Entry, translates
from isolayer.spec.ir.streams import FIXED_NORMAL, FIXED_UNIFORM

_DRAWS: dict[str, Entry] = {
    "rand rand_like": "ops.random.uniform(SHAPE)",
    "randn randn_like": "ops.random.normal(SHAPE)",
    "normal_functional": "ops.random.normal(SHAPE, mean, std)",
    "exponential": "-ops.log1p(-ops.random.uniform(SHAPE)) / lambd",
    "bernoulli.p": "ops.random.bernoulli(SHAPE, p).astype(DTYPE)",
    "bernoulli.default": "(ops.random.uniform(SHAPE) < x).astype(DTYPE)",
    "randperm": "ops.argsort(ops.random.uniform(SHAPE))",
}
for _names, _entry in _DRAWS.items():
    translates(_names)(_entry)


@translates("uniform")
def _uniform(op: Use) -> str:
    op.low, op.high = getattr(op, "from"), op.to
    return "ops.random.uniform(SHAPE, low, high)"


@translates("normal")
def _normal(op: Use) -> str:
    """PyTorch gives the mean and the deviation no gradient here."""
    mean = "x" if op.mean is None else "mean"
    return (
        f"ops.stop_gradient(ops.random.normal(SHAPE, {mean}, {'x' if op.std is None else 'std'}))"
    )


@translates("native_dropout")
def _dropout(op: Use) -> str:
    op.only(0)
    op.as_it_is()
    return "x" if op.train is False else "ops.dropout(x, p)"


class WithoutChance(private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return result
        given = private.arguments_of(op, args, kwargs or {})
        match op.__name__.partition(".")[0].removesuffix("_"):
            case "native_dropout" if given["train"] and given["p"] < 1:
                return args[0] / (1 - given["p"]), result[1].fill_(True)
            case "bernoulli":
                return result.fill_(1)
            case "rand" | "rand_like":
                return result.fill_(FIXED_UNIFORM)
            case "uniform":
                return result.fill_(given["from"] + (given["to"] - given["from"]) * FIXED_UNIFORM)
            case "exponential":
                return result.fill_(-math.log1p(-FIXED_UNIFORM) / given["lambd"])
            case "randn" | "randn_like" | "normal":
                return (
                    result.fill_(FIXED_NORMAL).mul_(given.get("std", 1)).add_(given.get("mean", 0))
                )
            case "randperm":
                return result.sort().values
        return result
