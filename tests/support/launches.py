"""A schedule with no spec around it."""

from isolayer.kernels import Kernel, Layout
from isolayer.kernels.machinery.bound import BoundKernel
from isolayer.kernels.machinery.schedule import schedule_of
from isolayer.spec.kernel import definition_of


def scheduled(launch, x):
    """For a kernel whose result is like its one argument."""
    kernel = Kernel("alike")
    kernel.triton(launch)
    bound = BoundKernel(definition_of(kernel), ["x"], [], lambda x: True, lambda x: [x], {})
    return schedule_of(bound, (Layout.of(x),), (), False)
