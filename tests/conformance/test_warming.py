import numpy as np

from isolayer.conformance.trials import as_layer


def test_a_model_with_the_same_code_and_other_constants_is_compiled_anew(checked):
    for table in (np.arange(200.0), np.arange(200.0)[::-1]):
        spec = as_layer(lambda x, table=table: x * table, "200")
        report = checked(spec, ["torch"], checks=["compiled"], examples=1)
        assert report.ok, str(report)
