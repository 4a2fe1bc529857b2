import os

import pytest

from isolayer.backends.checkpoints import drafts


def writing(text):
    return lambda path: path.write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_drafts_are_cleared(tmp_path):
    others = [".notes.draft", "model.0123abcd.draft"]
    for name in [*others, ".old.0123abcd.draft"]:
        (tmp_path / name).touch()
    (tmp_path / ".killed early.89abcdef.draft").mkdir()
    drafts.replace_whole(tmp_path / "new", writing("new"))
    assert names(tmp_path) == [*others, "new"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_in_the_middle_of_another_spoils_neither(has_locks, tmp_path, monkeypatch):
    attempts = []
    if not has_locks:
        monkeypatch.setattr(drafts, "_take", lambda lock: True)

    def interrupted(path):
        attempts.append(path)
        path.write_text("first")
        if len(attempts) == 1:
            drafts.replace_whole(tmp_path / "b", writing("second"))

    drafts.replace_whole(tmp_path / "a", interrupted)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a": "first",
        "b": "second",
    }
    assert len(attempts) == (1 if has_locks or os.name == "nt" else 2)
