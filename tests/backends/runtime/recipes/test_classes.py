import copy
import pickle
from pathlib import Path

import pytest
from frameworks import FRAMEWORKS

from isolayer import layers
from isolayer.backends import lower, native
from isolayer.layers import MLP
from isolayer.spec import SpecError

FOLDERS = [Path(file).parent for file in (__file__, layers.__file__)]


@pytest.mark.parametrize("backend", [*FRAMEWORKS, "numpy", "nnx", "keras"])
def test_a_pickle_holds_no_folder_of_a_source_file(backend):
    spec = MLP([2, 3, 1])  # it is made here, and its children in the catalogue
    for made in (lower(spec, backend), native(MLP, backend)([2, 3, 1]), spec):
        content = pickle.dumps(made)
        assert [folder for folder in FOLDERS if bytes(folder) in content] == []


def test_a_copy_quotes_the_line_that_made_it_and_a_pickle_only_names_it():
    model = lower(MLP([2, 1]), "numpy")
    with pytest.raises(SpecError, match=r"made at test_classes.py:\d+: model = lower"):
        copy.deepcopy(model)([1, 2, 3])
    with pytest.raises(SpecError, match=r"made at test_classes.py:\d+$"):
        pickle.loads(pickle.dumps(model))([1, 2, 3])
