"""Storages and tensors in blocks, and pinning in place."""
