"""One error that lists everything wrong with a checkpoint."""

from collections import defaultdict

_MOST_OF_A_KIND = 8


class CheckpointError(Exception):
    """A checkpoint cannot be saved or loaded. The message names the cause and the fix.

    >>> from isolayer.backends import CheckpointError
    >>> try:
    ...     load(lower(layers.Dense(2, 1), "numpy"), {"weight": np.ones((2, 1))})
    ... except CheckpointError as error:
    ...     print(error)
    cannot load the dict into Dense, which is unchanged.
    Missing (strict=False keeps the model's own values):
      bias
    """

    __module__ = "isolayer.backends"


class Problems:
    """Collects problems under headings, each of which says what to do."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = defaultdict(list)
        self.hints: list[str] = []
        self.cause: Exception | None = None

    def add(self, heading: str, line: str, cause: Exception | None = None) -> None:
        if cause:
            line = f"{line}: {type(cause).__name__}: {cause}"
        self._lines[heading].append(line)
        self.cause = self.cause or cause

    def raise_any(self, summary: str) -> None:
        if not self._lines:
            return
        text = [summary]
        for heading, lines in self._lines.items():
            text += [f"{heading}:", *(f"  {line}" for line in lines[:_MOST_OF_A_KIND])]
            if len(lines) > _MOST_OF_A_KIND:
                text.append(f"  and {len(lines) - _MOST_OF_A_KIND:,} more")
        raise CheckpointError("\n".join([*text, *dict.fromkeys(self.hints)])) from self.cause
