"""A script, since it needs processes of its own."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from isolayer.backends import load, lower, prune, state
from isolayer.layers import BatchNorm, Dropout, MaskedDense, Sequential
from isolayer.spec import init

X = torch.tensor(np.random.default_rng(0).normal(size=(8, 6)), dtype=torch.float32)
SPEC = Sequential([MaskedDense(6, 5, init.bernoulli(0.5)), Dropout(0.5)])


def in_each_process(rank, meeting_point):
    whole = lower(SPEC, "torch", random="portable")(X)
    distributed.init_process_group("gloo", meeting_point, rank=rank, world_size=2)
    own = X.chunk(2)[rank]

    # The first process's masks and stream win.
    model = lower(SPEC, "torch", seed=rank, random="portable")
    y = torch.nn.parallel.DistributedDataParallel(model)(own)
    torch.testing.assert_close(y, whole.chunk(2)[rank])

    norm = torch.nn.parallel.DistributedDataParallel(lower(BatchNorm(6), "torch"))
    norm(own).sum().backward()
    torch.testing.assert_close(norm.module.mean, 0.1 * own.mean(0))
    norm.eval()(own)
    torch.testing.assert_close(norm.module.mean, 0.1 * X[:4].mean(0))

    mesh = distributed.init_device_mesh("cpu", (2,))
    sharded = fully_shard(lower(SPEC, "torch", seed=1, random="portable"), mesh=mesh)
    values = state(lower(SPEC, "torch"))
    assert load(sharded, values).layers[0].weight.to_local().shape == (3, 5)
    np.testing.assert_equal(state(sharded), values)
    sharded.load_state_dict(sharded.state_dict())
    np.testing.assert_equal(state(prune(sharded, 0.8)), state(prune(lower(SPEC, "torch"), 0.8)))
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        meeting_point = Path(folder, "store").as_uri()
        torch.multiprocessing.start_processes(
            in_each_process, (meeting_point,), 2, start_method="fork"
        )
