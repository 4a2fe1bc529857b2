"""A sparse classifier for scikit-learn's 8 x 8 digits, declared once."""

from isolayer.layers import Dense, MaskedDense, Sequential, TopK
from isolayer.spec import init

classifier = Sequential(
    [
        MaskedDense(64, 256, mask=init.bernoulli(0.5), activation="relu"),
        TopK(fraction=0.25),
        MaskedDense(256, 128, mask=init.bernoulli(0.5), activation="relu"),
        TopK(fraction=0.25),
        Dense(128, 10),
    ]
)
