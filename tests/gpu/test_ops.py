"""Rules of the ops at sizes where a framework changes to another GPU kernel."""

import numpy as np
import pytest
from modes import MODES, run_all
from rows import awkward

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

RANKINGS = {
    "top 1": lambda x: ops.top_k(x, 1)[1],
    "top 16": lambda x: ops.top_k(x, 16)[1],
    "top 100": lambda x: ops.top_k(x, 100)[1],
    "kept": lambda x: ops.keep_top_k(x, 16) != 0,
    "order": ops.argsort,
    "reverse order": lambda x: ops.argsort(x, descending=True),
    "largest": lambda x: ops.argmax(x, -1),
    "least": lambda x: ops.argmin(x, -1),
}


@pytest.mark.parametrize("mode", MODES)
def test_long_rows_rank_nan_zeros_and_ties_as_short_ones_do(mode):
    x = awkward((4, 5000))
    x[1, 3:] = np.nan_to_num(x[1, 3:], posinf=9, neginf=-9)
    x[1, :3], x[2], x[3] = [np.nan, -np.nan, np.inf], -0.0, np.nan_to_num(x[3])
    specs = {name: as_layer(ranking, "4 5000") for name, ranking in RANKINGS.items()}
    backend = mode.partition("-")[0]
    found = run_all(mode, {k: (lower(s, backend, kernels="off"), [x]) for k, s in specs.items()})
    for name, spec in specs.items():
        np.testing.assert_array_equal(found[name].outputs[0], lower(spec, "numpy")(x), name)
