"""pinpool_stats."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """A pool's figures, exact whenever no other call is running."""

    live_bytes: int
    pending_bytes: int
    held_bytes: int
    cached_bytes: int
    largest_free_bytes: int
    pinned_bytes: int
    peak_pinned_bytes: int
    total_pinned_bytes: int
    pin_calls: int
    unpin_calls: int
    max_pinned_bytes: int
    reserved_bytes: int
    metadata_bytes: int
    live_blocks: int
    total_blocks: int
    waiters: int
    total_waits: int
    streams: int
    events: int
    event_queries: int
    writes_after_free: int


def unpack_stats(struct: bytes) -> Stats:
    return Stats(*memoryview(struct).cast("Q"))
