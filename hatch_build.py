"""Gives an editable install a folder of links, laid out as the wheel is.

An import hook could map the folders too, but type checkers and editors do not run one.
"""

import shutil
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Links(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        root, targets = Path(self.root), self.build_config.target_config
        [folder] = targets["dev-mode-dirs"]
        shutil.rmtree(root / folder, ignore_errors=True)
        package = root / folder / "isolayer"
        package.mkdir(parents=True)
        parts = [root / part for part in targets["only-include"] if part != "api"]
        for source in [*parts, *(root / "api").glob("*.*")]:
            (package / source.name).symlink_to(Path("../..", source.relative_to(root)))
