"""torchdata's resumable loader, on the fast path. Importing this needs torchdata."""

from typing import Any, TypeVar

import torch

from pinpool.torch._compat.backends import torchdatas
from pinpool.torch._loader.dataloader import DataLoader

try:
    from torchdata import stateful_dataloader
except ImportError as error:
    raise ImportError(
        f"pinpool.torch.StatefulDataLoader needs torchdata: pip install torchdata ({error})"
    ) from error

_Sample_co = TypeVar("_Sample_co", covariant=True)


class StatefulDataLoader(DataLoader[_Sample_co], stateful_dataloader.StatefulDataLoader):  # type: ignore[misc]
    """torchdata's class, with what pinpool's DataLoader adds. Either resumes the other's state.

    >>> state = pinpool.torch.StatefulDataLoader(dataset, 64, device="cuda").state_dict()
    """

    _pinpool_backend = torchdatas(stateful_dataloader.StatefulDataLoader)

    # Lightning rebuilds a loader from these names, and the stock class's.
    def __init__(
        self,
        *args: Any,
        device: torch.device | str | int | None = None,
        channel_size: float | None = None,
        snapshot_every_n_steps: int | None = 1,
        **kwargs: Any,
    ) -> None:
        kwargs.update(snapshot_every_n_steps=snapshot_every_n_steps)
        super().__init__(*args, device=device, channel_size=channel_size, **kwargs)
