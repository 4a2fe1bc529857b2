import pkgutil

import pytest

from isolayer import kernels
from isolayer.cli import main


@pytest.mark.slow
def test_it_tries_every_kernel_through_every_framework(capsys):
    assert main(["doctor"]) == 0
    rows = {
        line.split()[0]: line.split()[1:]
        for line in capsys.readouterr().out.splitlines()
        if line.strip()
    }
    assert len(rows["version"]) == 3
    for folder in pkgutil.iter_modules(kernels.__path__):
        assert not folder.ispkg or rows[folder.name] == ["ok"] * 3
