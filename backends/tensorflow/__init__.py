"""TensorFlow: a model is a `tf.Module`."""

from isolayer.backends.registry import Backend

BACKEND = Backend("tensorflow", order=2, is_generated=True)
