"""What you need to write a kernel of your own, and our kernels. None knows a framework."""

from typing import TYPE_CHECKING

from isolayer import _exports

if TYPE_CHECKING:
    from isolayer.kernels.machinery.bound import Layout
    from isolayer.kernels.machinery.launch import Launch
    from isolayer.spec.kernel import Kernel
else:
    __getattr__, __dir__ = _exports.lazily(
        __name__,
        {
            "isolayer.kernels.machinery.bound": "Layout",
            "isolayer.kernels.machinery.launch": "Launch",
            "isolayer.spec.kernel": "Kernel",
        },
    )

__all__ = ["Kernel", "Launch", "Layout"]
