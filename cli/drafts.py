"""Writes several files so that a failure leaves none of them changed."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from isolayer.spec import SpecError


@contextlib.contextmanager
def all_or_none(paths: Iterable[Path]) -> Iterator[dict[Path, Path]]:
    """Gives a draft to write for each path. They take those paths once all are written."""
    drafts = {path: path.with_name(f".{path.name}.draft") for path in paths}
    try:
        yield drafts
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise SpecError(
            f"cannot write {error.filename}: {error.strerror}. Choose another folder with -o."
        ) from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
