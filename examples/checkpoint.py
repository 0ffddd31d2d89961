"""Loads ResNet-50, trains it, and writes a checkpoint while the next steps run.

Usage: checkpoint.py WEIGHTS CHECKPOINT [DEVICE]
WEIGHTS is a safetensors file or its folder, such as `hf download timm/resnet50.a1_in1k` gives.
It needs torchvision, and a GPU unless DEVICE is cpu.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torchvision

import pinpool.torch


def write(snapshot: object, path: str) -> None:
    pinpool.torch.wait(snapshot)
    torch.save(snapshot, path)


def main(weights: str, checkpoint: str, device: str = "cuda") -> None:
    with torch.device("meta"):  # so that no time goes into weights that are replaced at once
        model = torchvision.models.resnet50()
    model.load_state_dict(pinpool.torch.load_safetensors(weights, device), assign=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with ThreadPoolExecutor(1) as writer:
        for step in range(1, 4):
            batch = torch.rand(4, 3, 64, 64), torch.randint(1000, (4,))
            images, labels = pinpool.torch.to_device(batch, device)
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 1:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                snapshot = pinpool.torch.to_host(state, pin_memory=True, non_blocking=True)
                writing = writer.submit(write, snapshot, checkpoint)
        writing.result()
    print(f"trained {step} steps, and saved the state after the first")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
