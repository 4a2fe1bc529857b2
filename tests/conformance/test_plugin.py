import subprocess
import sys

import pytest
from installed import needs

from isolayer.conformance.checks import CHECKS

TESTS = """
from isolayer.conformance import suite
from isolayer.layers import Dense, Sequential
from isolayer.spec import ops

right, wrong = Dense(2, 2), Sequential([ops.primitive(torch="-x")(lambda x: x)])
test_layers = suite({"right": right, "wrong": wrong}, examples=2)
"""


@pytest.mark.promises
def test_one_line_gives_a_test_for_each_layer_check_and_backend(tmp_path):
    needs("torch")
    (tmp_path / "test_mine.py").write_text(TESTS)
    flags = ["-v", "-k", "torch and (values or kernels)", "--isolayer-seed", "7"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    for line in (
        "test_layers[right-values-torch] PASSED",
        "test_layers[right-kernels-torch] SKIPPED",
        "test_layers[wrong-values-torch] FAILED",
        "values on torch: the output at",
        "with seed 7",
        f"1 failed, 1 passed, 2 skipped, {2 * len(CHECKS) * 3 - 4} deselected",
    ):
        assert line in done.stdout, done.stdout
