"""Trains on batches that are on the GPU already, or on the CPU where there is none.

It needs PyTorch.
"""

import ctypes
import sys

import torch

import pinpool.torch

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and hasattr(ctypes.CDLL("libcuda.so.1"), "pinpool_sim"):
        print("The simulator runs no kernels, so this trains on the CPU.", file=sys.stderr)
        device = "cpu"
    dataset = torch.utils.data.TensorDataset(torch.rand(512, 1024), torch.rand(512, 1))
    loader = pinpool.torch.DataLoader(dataset, 64, shuffle=True, num_workers=2, device=device)
    model = torch.nn.Linear(1024, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for inputs, targets in loader:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")
