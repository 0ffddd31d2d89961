"""PyTorch on pinpool."""

from pinpool.torch._install import install
from pinpool.torch._loader import DataLoader
from pinpool.torch._supply import FallbackWarning

__all__ = ["DataLoader", "FallbackWarning", "install"]
