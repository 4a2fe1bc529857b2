"""What users have put into a TensorFlow model: modules, Keras layers and variables."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.additions import Added, Additions, contained, keras_weights, searched


def is_keras_layer(node: Any) -> bool:
    """Without importing Keras. Its layers are no `tf.Module`, so TensorFlow overlooks them."""
    return hasattr(type(node), "compute_output_spec")


def additions(module: Any) -> Additions:
    def members(node: Any) -> Iterator[tuple[Any, Any]]:
        found = contained(node)
        if is_keras_layer(node):
            found = ((name, getattr(x, "value", x)) for name, x in keras_weights(node))
        elif isinstance(node, tf.Module):
            found = ((name, x) for name, x in vars(node).items() if not name.startswith("_self_"))
        for key, x in found:
            yield key, Added(module._manifest, x, x.trainable) if isinstance(x, tf.Variable) else x

    return searched(module, members)
