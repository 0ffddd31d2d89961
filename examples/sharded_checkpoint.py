"""Trains with FSDP2, and saves with torch.distributed.checkpoint while the next steps run.

Usage: torchrun --nproc-per-node=GPUS sharded_checkpoint.py FOLDER [cuda | cpu]
It needs a GPU for each process, unless it is given cpu.
"""

import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pinpool.torch


def write(snapshot: dict[str, Any], folder: str, group: Any) -> None:
    pinpool.torch.wait(snapshot)
    save(snapshot, checkpoint_id=folder, process_group=group)


def main(folder: str, device: str = "cuda") -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # The writer's collectives must not mix with those of training.
    writers_group = dist.new_group(backend="gloo")
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1))
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for step in range(1, 6):
            model(torch.rand(8, 256, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 2 == 0:
                if writing:
                    writing.result()  # so that only one snapshot is pinned
                weights, moments = get_state_dict(model, optimizer)
                state = {"model": weights, "optimizer": moments}
                snapshot = pinpool.torch.to_host(state, pin_memory=True, non_blocking=True)
                writing = writer.submit(write, snapshot, f"{folder}/step-{step}", writers_group)
                del snapshot
        if writing:
            writing.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
