"""Keras 3: a model is a `keras.layers.Layer` around the classes of Keras's own backend."""

from isolayer.backends.registry import Backend

BACKEND = Backend("keras", order=102, needs="keras")
