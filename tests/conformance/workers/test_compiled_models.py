import numpy as np

from isolayer.backends import native
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import Layer, shaped, static


def test_a_model_with_the_same_code_and_other_constants_is_compiled_anew(checked):
    for table in (np.arange(200.0), np.arange(200.0)[::-1]):
        spec = as_layer(lambda x, table=table: x * table, "200")
        report = checked(spec, ["torch"], checks=["compiled"], examples=1)
        assert report.ok, str(report)


class Scale(Layer):
    factor: float = static(default=1.0)

    @shaped("2")
    def forward(self, x):
        return x * self.factor


def test_a_port_that_extends_a_generated_class_is_made_anew(checked):
    class Extended(native(Scale, "torch")):
        def __init__(self, spec):
            super().__init__()
            self.more = spec.factor

        def __call__(self, x):
            return super().__call__(x) * self.more

    options = {"checks": ["compiled"], "examples": 1, "vary": {"factor": [2.0, 3.0]}}
    report = checked(Scale(), against={"torch": Extended}, shrinks=False, **options)
    assert report.ok, str(report)
