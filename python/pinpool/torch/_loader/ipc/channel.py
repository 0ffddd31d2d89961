"""The two ends of an elastic channel."""

import itertools
import os
from contextlib import nullcontext, suppress
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

import torch

from pinpool import _native
from pinpool._errors import Error
from pinpool._pool import pool_for
from pinpool._stats import Stats, unpack_stats

Token = tuple[int, int]


class User(Protocol):
    is_running: bool

    def needed_bytes(self) -> int: ...


class Channel(_native.Handle):
    """It lives as long as any loader that uses it, and any batch in it."""

    def __init__(self, cap: int, *, pins: bool) -> None:
        self.pins = pins
        self.pid = os.getpid()
        self.users: WeakSet[User] = WeakSet()
        self.address = _native.open_channel(self, pool_for(pinned=pins), cap)

    def claim_into(self, blocks: dict[Token, _native.Block], tokens: list[Token]) -> None:
        """No signal handler can run between a claim and the block's entry."""
        new = [token for token in tokens if token not in blocks]
        blocks.update(zip(new, map(_native.claim, itertools.repeat(self), new), strict=True))

    def shrink(self) -> None:
        """Only pins are worth keeping between epochs: the stock loader keeps nothing.

        Without them no GPU is waited for, so memory then goes back as kept batches do.
        """
        with suppress(Error):  # it is a parent's, or CUDA has failed
            users = [user for user in self.users if self.pins or user.is_running]
            keep = max([user.needed_bytes() for user in users], default=0)
            _native.trim_channel(self, keep)
            if not (self.pins or sum(user.is_running for user in self.users)):
                _native.trim_at_each_free(self, keep)

    def stats(self) -> Stats:
        return unpack_stats(_native.channel_stats(self))


_shared: WeakValueDictionary[tuple[int, bool], Channel] = WeakValueDictionary()


def channel_for(cap: int | None, gpu: int | None) -> Channel:
    """The process's, unless there is a cap. With a GPU it pins, under that one's context."""
    key = os.getpid(), gpu is not None
    if cap is None and (channel := _shared.get(key)):
        return channel
    with torch.cuda.device(gpu) if gpu is not None else nullcontext():
        channel = Channel(cap or 0, pins=gpu is not None)
    return _shared.setdefault(key, channel) if cap is None else channel


class Producer(_native.Handle):
    def __init__(self, address: bytes) -> None:
        self._dropped: set[int] = set()  # the addresses of the blocks that nothing refers to
        _native.open_producer(self, address)

    def take(self, size: int, *, may_pin: bool) -> _native.Block:
        """Never waits, so no order of batches and no habit of the user's can make a deadlock."""
        return _native.take(self, size, may_pin, self._dropped)

    def publish(self, address: int) -> Token | None:
        """None if a tensor of this process still lies in the block."""
        if address not in self._dropped:
            return None
        self._dropped.remove(address)
        return _native.publish(self, address)

    def give_back_dropped(self) -> list[int]:
        """Gives their addresses."""
        addresses = [self._dropped.pop() for _ in range(len(self._dropped))]
        for address in addresses:
            with suppress(Error):  # the channel is gone
                _native.give_back(self, address)
        return addresses
