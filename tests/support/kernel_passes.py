"""Both passes of one of our kernels with no framework, between guard bands."""

import numpy as np

from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.host import Threads, run_on_host
from isolayer.kernels.workloads import kernel_of


def both_passes(name, route, arrays, upstream, threads=2):
    """The result, and then the gradients."""
    kernel = kernel_of(name, "float64" if upstream.dtype == np.float64 else "float32")

    def run(inputs, backward):
        outputs = [np.empty(*x) for x in kernel.outputs([*map(Layout.of, inputs)], (), backward)]
        run_on_host(kernel, route, inputs, outputs, (), backward, Threads(threads), is_guarded=True)
        return outputs

    outputs = run(arrays, False)
    saved = outputs if kernel.definition.saves_results else outputs[1:]
    return [outputs[0], *run([*arrays, *saved, upstream], True)]
