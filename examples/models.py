"""A sparse classifier for scikit-learn's 8 x 8 digits, declared once."""

from isolayer import init, layers

classifier = layers.Sequential(
    [
        layers.MaskedDense(64, 256, mask=init.bernoulli(0.5), activation="relu"),
        layers.TopK(fraction=0.25),
        layers.MaskedDense(256, 128, mask=init.bernoulli(0.5), activation="relu"),
        layers.TopK(fraction=0.25),
        layers.Dense(128, 10),
    ]
)
