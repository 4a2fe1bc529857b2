"""No fixture tells where it was made."""

import io
import pickle
import pickletools
import re
import zipfile

import pytest

from .releases import FIXTURES

ABSOLUTE_PATH = re.compile(
    rb"(?<![\w./:)\]-])/\w[\w.-]+/[\w.-]+"
    rb"|\b[A-Z]:\\+\w\w+\\"
    # In a binary file a length may stand before the path, and read as a letter.
    rb"|/(?:home|Users|root|tmp|usr|opt)/|site-packages"
)


def pieces(content):
    """The content, and whatever zips and pickles hold inside it."""
    yield content
    if content.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        for name in archive.namelist():
            yield name.encode()
            yield from pieces(archive.read(name))
    elif re.match(rb"\x80[\x02-\x05].*\.\Z", content, re.DOTALL):
        for _, value, _ in pickletools.genops(content):
            if isinstance(value, str | bytes):
                yield from pieces(value.encode() if isinstance(value, str) else value)


def absolute_paths(content):
    return {path for piece in pieces(content) for path in ABSOLUTE_PATH.findall(piece)}


def test_no_fixture_holds_an_absolute_path():
    files = [p for p in FIXTURES.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    assert files
    assert {
        file.name: found for file in files if (found := absolute_paths(file.read_bytes()))
    } == {}


@pytest.mark.parametrize("path", ["/data/" + "x" * 60 + "/models.py", r"C:\Code\models.py"])
def test_a_path_is_found_in_a_pickle_in_a_zip_in_a_pickle(path):
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", pickle.dumps(path))
    assert absolute_paths(pickle.dumps(zipped.getvalue()))
    assert not absolute_paths(pickle.dumps("isolayer/layers/mlp.py"))
