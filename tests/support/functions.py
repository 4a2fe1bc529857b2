"""Wraps a plain function of tensors as a layer, so that a test can state one in a line."""

from isolayer.spec import Layer, shaped


def as_layer(function, *shapes):
    forward = [
        lambda self: function(),
        lambda self, a: function(a),
        lambda self, a, b: function(a, b),
        lambda self, a, b, c: function(a, b, c),
    ][len(shapes)]
    return type("Function", (Layer,), {"forward": shaped(*shapes)(forward)})()
