import itertools

from isolayer.backends.runtime.arguments import plainly_fits
from isolayer.spec.ir.entries import fits


def tuples(items):
    return [found for length in range(4) for found in itertools.product(items, repeat=length)]


def test_the_shortcut_accepts_only_what_fits():
    for entries in tuples(["...", "n", 2, 3]):
        for shape in tuples([2, 3, None]) if entries.count("...") < 2 else ():
            assert not plainly_fits(shape, entries) or fits(shape, entries, {})
    assert all(plainly_fits((5, 3), entries) for entries in [("...",), ("...", 3), ("n", 3)])
