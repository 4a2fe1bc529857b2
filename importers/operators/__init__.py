"""The table from PyTorch's operators to our ops. Each file adds its own entries."""

from isolayer.importers.operators import arithmetic, draws, linalg, nn, reductions, shapes  # noqa: F401
from isolayer.importers.operators.table import ELEMENTWISE as ELEMENTWISE
from isolayer.importers.operators.table import TABLE as TABLE
from isolayer.importers.operators.table import WANTS_CHANNELS_LAST as WANTS_CHANNELS_LAST
from isolayer.importers.operators.table import name_in_table as name_in_table
