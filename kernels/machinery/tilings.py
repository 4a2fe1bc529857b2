"""Each GPU kernel's block size and warps. `make gpu` sweeps them, and writes a new table."""

from typing import NamedTuple


class Tiling(NamedTuple):
    block: int  # how much a program holds at once; each kernel's `launch` says of what
    warps: int


# The card that was swept. With none, the tilings are guesses that do not spill.
MEASURED_ON: str | None = None
TILINGS = {
    "edge_softmax": Tiling(512, 4),
    "edge_softmax backward": Tiling(512, 4),
    "gather_sum": Tiling(1024, 4),
    "gather_sum backward": Tiling(1024, 4),
    "grouped_matmul": Tiling(64, 8),
    "grouped_matmul backward": Tiling(64, 8),
    "keep_top_k short": Tiling(512, 1),
    "keep_top_k wide": Tiling(4096, 4),
    "keep_top_k long": Tiling(2048, 8),
    "linear_cross_entropy": Tiling(64, 8),
    "linear_cross_entropy backward": Tiling(64, 8),
    "linear_recurrence": Tiling(1024, 4),
    "linear_recurrence backward": Tiling(1024, 4),
    "masked_product": Tiling(64, 8),
    "masked_product backward": Tiling(32, 8),
    "nearest_indices": Tiling(64, 8),
    "segment_softmax": Tiling(512, 4),
    "segment_softmax backward": Tiling(512, 4),
    "sparse_matmul": Tiling(64, 4),
    "sparse_matmul backward": Tiling(64, 4),
    "spline": Tiling(1024, 8),
    "spline backward": Tiling(1024, 8),
    "top_k_product": Tiling(2048, 8),
    "top_k_product backward": Tiling(2048, 8),
}
