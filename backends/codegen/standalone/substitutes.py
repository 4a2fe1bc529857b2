"""What a standalone file has in place of the definitions of the same names."""

import re

KERNEL_MODES = ("auto", "off")
# Each file has custom ops of its own, so that two files can be imported together.
OP_LIBRARY = re.sub(r"\W", "_", f"standalone_{__name__}")


class SpecError(Exception):
    """A model is made or called wrongly. The message names the cause and the fix."""

    located = False
