"""Prints, for pip, the oldest version of each dependency that users may have."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
extras = [
    each
    for name, group in project["optional-dependencies"].items()
    if name not in ("dev", "test")
    for each in group
]
for requirement in [*project["dependencies"], *extras]:
    if floor := re.match(r"(\w+)>=([\d.]+)", requirement):
        print("==".join(floor.groups()))
