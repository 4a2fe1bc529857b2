"""Warnings for a load that succeeds, but most likely not with the values that were meant."""

from isolayer.spec.errors import warn_of_model


def warn_of_codes(label: str, dtype: str) -> None:
    """For values on their way into a trainable."""
    if dtype in ("int8", "uint8", "int16", "uint16"):
        warn_of_model(
            f"{label} holds {dtype}, as quantised weights do, and is loaded with no scale. "
            "Turn the codes into floats first, as a transform in load's rename= can."
        )


def warn_of_missing_mask(label: str) -> None:
    warn_of_model(
        f"{label} is loaded without its mask, so the model's own mask sets some of its values to "
        "0 for good. Load the mask with it or before it."
    )
