"""The table of operators, on PyTorch's own samples: each call is imported, and so verified.

python -m benchmarks.importing.samples [--samples N] [NAME ...]
"""

import argparse
import collections
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from isolayer.importers import Importer
from isolayer.importers.private import tree_leaves, tree_map
from isolayer.spec import SpecError

AGREES, REFUSED, FAILS = "agrees", "is refused", "fails"
# Their results are not defined, or depend on chance.
UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "normal", "multinomial")
# How the samples name the operators of core ATen, where that is another name.
ALIASES = """
    addmm amax amin as_strided cdist diagonal expand full_like gather
    grid_sampler_2d index_put index_select log_softmax masked_scatter max min
    native_layer_norm nn.functional.adaptive_avg_pool1d nn.functional.adaptive_avg_pool2d
    nn.functional.adaptive_avg_pool3d nn.functional.avg_pool1d nn.functional.avg_pool2d
    nn.functional.avg_pool3d nn.functional.batch_norm nn.functional.conv1d nn.functional.conv2d
    nn.functional.conv3d nn.functional.conv_transpose1d nn.functional.conv_transpose2d
    nn.functional.elu nn.functional.embedding nn.functional.embedding_bag nn.functional.gelu
    nn.functional.group_norm nn.functional.hardtanh nn.functional.interpolate
    nn.functional.layer_norm nn.functional.leaky_relu nn.functional.linear nn.functional.max_pool1d
    nn.functional.max_pool2d nn.functional.max_pool3d nn.functional.pad nn.functional.pdist
    nn.functional.relu nn.functional.scaled_dot_product_attention softmax fft.rfft __getitem__
"""
# The samples' own function seeds PyTorch, for a dropout that is left out here.
UNSEEDED = {
    "nn.functional.scaled_dot_product_attention": torch.nn.functional.scaled_dot_product_attention
}


class Call(torch.nn.Module):
    """It takes the sample's tensors as arguments."""

    def __init__(self, function: Any, sample: Any) -> None:
        super().__init__()
        self.function, self.given = function, [(sample.input, *sample.args), sample.kwargs]

    def forward(self, *tensors: torch.Tensor) -> Any:
        own = iter(tensors)
        args, kwargs = tree_map(lambda x: next(own) if torch.is_tensor(x) else x, self.given)
        results = tree_leaves(self.function(*args, **kwargs))
        return [part for y in results for part in ((y.real, y.imag) if y.is_complex() else (y,))]


def is_core(info: Any) -> bool:
    """Whether it is in core ATen, and has static shapes."""
    packet = getattr(torch.ops.aten, info.name, None)
    tags = [getattr(packet, name).tags for name in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.core in x and torch.Tag.dynamic_output_shape not in x for x in tags)
    is_wanted = is_tagged or info.name in ALIASES.split()
    return is_wanted and not any(word in info.name for word in (*UNDEFINED, "backward", "resize"))


def outcomes(info: Any, count: int) -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
    samples = [x for x in info.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]
    for sample in itertools.islice(samples, 0, None, -(-len(samples) // count) or 1):
        call = Call(UNSEEDED.get(info.name, info.op), sample)
        tensors = [x for x in tree_leaves(call.given) if torch.is_tensor(x)]
        if not tensors:
            continue
        try:
            Importer().run(call, tensors, {})
            yield AGREES, ""
        except SpecError as error:
            yield FAILS if "disagrees" in str(error) else REFUSED, f"{sample.summary()}\n{error}"
        except Exception as error:
            yield FAILS, f"{sample.summary()}\n{error!r}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=3, help="of each operator, evenly spread")
    options, totals = parser.parse_args(), collections.Counter[str]()
    warnings.simplefilter("ignore")
    infos = [x for x in op_db if (x.name in options.names if options.names else is_core(x))]
    infos = [x for x in infos if x.supported_dtypes("cpu")]
    for info in infos:
        for outcome, text in outcomes(info, options.samples):
            totals[outcome] += 1
            if outcome != AGREES:
                print(f"{info.name} {info.variant_test_name} {outcome}: {text}", flush=True)
    print(f"{len(infos)} operators: {dict(totals)}; {totals[AGREES] / totals.total():.1%} agree")


if __name__ == "__main__":
    main()
