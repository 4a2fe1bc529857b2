"""Trains the classifier in two processes, with DDP and with FSDP2."""

import tempfile
from pathlib import Path

import torch
from common import BATCHES, RATE, classifier, report
from torch import distributed
from torch.distributed.fsdp import fully_shard

from isolayer import lower


def train(model: torch.nn.Module, rank: int = 0, processes: int = 1) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in BATCHES:
        x, labels = (torch.tensor(each).chunk(processes)[rank] for each in batch)
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        if processes > 1:
            distributed.all_reduce(loss := loss.detach() / processes)
        losses.append(loss.item())
    return losses


def in_each_process(rank: int, meeting_point: str) -> None:
    alone = train(lower(classifier, "torch"))
    distributed.init_process_group("gloo", meeting_point, rank=rank, world_size=2)

    model = lower(classifier, "torch", kernels="require")
    report("DDP", train(torch.nn.parallel.DistributedDataParallel(model), rank, 2), alone, model)

    model = lower(classifier, "torch", kernels="require")
    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in (*model.layers[::2], model):
        fully_shard(module, mesh=mesh)
    report("FSDP2", train(model, rank, 2), alone, model)
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(in_each_process, (Path(folder, "store").as_uri(),), nprocs=2)
