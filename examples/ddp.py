"""Trains a small model with PyTorch's DistributedDataParallel on CPUs, and resumes after a failure.

    mpictl run --torch --local-agents 2 --restarts 2 --checkpoint-dir saved python3 examples/ddp.py

Nothing here is special to mpictl but the default of --checkpoints, so torchrun runs it too. Rank 0 saves
after every epoch, in a directory that every node must see. Kill a rank, and the next attempt goes on from there.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAMPLES = 512
FEATURES = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fit a linear model on several ranks.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds to rest after each epoch")
    parser.add_argument("--checkpoints", type=Path, default=os.environ.get("MPICTL_CHECKPOINT_DIR", "."))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    # Every rank makes the same data, and the sampler gives each its own part.
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES)
    targets = inputs @ torch.randn(FEATURES, 1)
    data = TensorDataset(inputs, targets)
    sampler = DistributedSampler(data)

    model = torch.nn.Linear(FEATURES, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    checkpoint = arguments.checkpoints / "ddp.pt"
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
    parallel = DistributedDataParallel(model)
    print(f"rank {rank} of {size} starts after epoch {done}", flush=True)

    for epoch in range(done + 1, arguments.epochs + 1):
        sampler.set_epoch(epoch)
        for batch, expected in DataLoader(data, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(parallel(batch), expected).backward()
            optimizer.step()
        if rank == 0:
            # The rename keeps a failure from leaving half of a checkpoint.
            draft = checkpoint.with_suffix(".draft")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, draft)
            draft.replace(checkpoint)
            print(f"epoch {epoch} saved", flush=True)
        time.sleep(arguments.pause)

    loss = torch.nn.functional.mse_loss(model(inputs), targets).item()
    print(f"rank {rank} of {size} ends with loss {loss:.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
