"""Each example exits 1 unless two devices give one device's losses, with the masks unchanged."""

import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import each_framework
from installed import needs

pytestmark = pytest.mark.promises
ROOT = Path(__file__).parents[2]


def run(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@each_framework
def test_the_example(backend):
    needs(backend)
    run(ROOT / f"examples/distributed/in_{backend}.py")


@each_framework
def test_kernels_buffers_dropout_and_checkpoints_on_two_devices(backend):
    needs(backend)
    run(ROOT / f"tests/support/two_devices/in_{backend}.py")
