"""Sparse layers, graphs and experts beside their peers. It exits 1 if one misses a target."""

import subprocess
import sys

# Each has a process of its own, since it may change how memory is allocated.
codes = [
    subprocess.run([sys.executable, "-m", f"{__package__}.{part}"], check=False).returncode
    for part in ("products", "graphs", "experts")
]
sys.exit(any(codes))
