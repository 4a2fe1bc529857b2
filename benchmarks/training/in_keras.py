"""The models in Keras 3, on whichever framework KERAS_BACKEND names."""

import keras
from keras import layers

from benchmarks.training.specs import CLASSES, HEADS, SHAPES, WIDTH


def keras_model(name: str) -> keras.Model:
    x = inputs = keras.Input(SHAPES[name][1:])
    if name == "MLP":
        x = layers.Dense(256, "relu")(layers.Dense(256, "relu")(x))
    elif name == "CNN":
        for channels in (16, 32):
            x = layers.BatchNormalization()(layers.Conv2D(channels, 3, padding="same")(x))
            x = layers.MaxPool2D()(layers.ReLU()(x))
        x = layers.Flatten()(x)
    else:
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normed, normed, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
        x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))
