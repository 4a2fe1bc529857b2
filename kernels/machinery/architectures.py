"""The GPUs that the kernels are compiled for. For any other, LLVM may end the process."""

from typing import NamedTuple

from isolayer.kernels.machinery.bound import MachineError


class Architecture(NamedTuple):
    name: str
    # The oldest PTX that has it, for the sake of old drivers. Triton 3.9 needs at least 7.8.
    ptx: int | None = None
    triton: tuple[int, int] = (3, 6)  # the first release that compiles for it

    @property
    def is_nvidia(self) -> bool:
        return self.ptx is not None

    @property
    def capability(self) -> int:
        """NVIDIA's number for it, such as 90."""
        return int(self.name.removeprefix("sm_"))


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_70", ptx=78),
        Architecture("sm_75", ptx=78),
        Architecture("sm_80", ptx=78),
        Architecture("sm_86", ptx=78),
        Architecture("sm_87", ptx=78),
        Architecture("sm_89", ptx=78),
        Architecture("sm_90", ptx=80),
        Architecture("sm_100", ptx=86),
        Architecture("sm_103", ptx=88),
        Architecture("sm_107", ptx=94, triton=(3, 9)),
        Architecture("sm_110", ptx=90, triton=(3, 7)),
        Architecture("sm_120", ptx=87),
        Architecture("sm_121", ptx=88),
        *map(Architecture, ("gfx90a", "gfx942", "gfx950")),
        *map(Architecture, ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")),
    )
}


def find_architecture(card: int | str) -> Architecture:
    """For NVIDIA's 90, "9.0", "sm_90" or "sm_90a", or AMD's "gfx942", if Triton has it."""
    name = str(card).lower().replace(".", "")
    name = f"sm_{name}" if name.isdigit() else name
    found = ARCHITECTURES.get(name.removesuffix("a") if name.startswith("sm_") else name)
    if found is None:
        raise MachineError(
            f"the GPU architecture {name!r} is unknown. The kernels are built for "
            f"{', '.join(ARCHITECTURES)}. For a newer card, upgrade isolayer"
        )
    installed = _triton_release()
    if installed < found.triton:
        raise MachineError(
            "Triton {}.{} cannot compile for {}. Install Triton {}.{} or later, or a PyTorch that "
            "brings it".format(*installed, found.name, *found.triton)
        )
    return found


def _triton_release() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))
