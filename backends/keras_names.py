"""The names under which Keras files a model's weights: `Dense1`, `Dense2`, `Conv`.

Keras takes them from the classes of the layers in a list. Released files hold them, so they stay
the same however the generated classes are named.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence


def numbered(specs: Sequence[str], taken: Iterable[str]) -> list[str]:
    """A name for each distinct layer, children first, from the name of its spec's class."""
    counts, used, names = Counter(specs), set(taken), []
    for spec in specs:
        stem = f"{spec}_" if spec[-1].isdigit() else spec
        bare = [spec] if counts[spec] == 1 else []
        options = itertools.chain(bare, (f"{stem}{n}" for n in itertools.count(1)))
        names.append(next(name for name in options if name not in used))
        used.add(names[-1])
    return names
