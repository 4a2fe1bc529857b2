import torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops


def test_a_nan_query_stays_nan_when_the_compiled_length_may_change():
    spec = as_layer(lambda query, key: ops.attention(query, key, key), "1 1 m 4", "1 1 n 4")
    query, key = torch.ones(1, 1, 2, 4), torch.ones(1, 1, 3, 4)
    query[0, 0, 0, 0] = torch.nan
    torch._dynamo.mark_dynamic(key, 2)
    torch.compiler.reset()
    y = torch.compile(lower(spec, "torch"), backend="aot_eager", fullgraph=True)(query, key)
    assert y[0, 0].isnan().all(-1).tolist() == [True, False]
