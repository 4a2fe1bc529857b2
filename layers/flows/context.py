"""The context of a conditional flow."""

from isolayer.spec import Tensor, ops


def context_size(bijector: object) -> int:
    return getattr(bijector, "n_context", 0)


def require_context(n_context: int, context: Tensor | None) -> None:
    if n_context:
        problem = f"it needs a context. Pass context=, with a last axis of {n_context}."
    else:
        problem = "it takes no context. Leave that out, or build it with n_context=."
    ops.require((context is not None) == (n_context > 0), problem)


def joined(x: Tensor, context: Tensor | None) -> Tensor:
    return x if context is None else ops.concat([x, context], -1)
