"""A batch in the channel: a block for each large piece of data, and one *pack* for the rest.

The pack holds a header, the small pieces, and two pickles: the Contents, and the batch's structure,
in which a number stands for each of the contents' items, and a pickle for each long list of
plain values. A ticket names the pack.

A *direct* tensor is made where it belongs, in pinned memory or on the GPU. All others arrive as the
stock loader's workers send them. A *handle* is what must not be copied, such as shared memory.
"""

import struct
from typing import Any, NamedTuple

from pinpool.torch._loader.ipc.channel import Token

# A smaller piece is copied out of the pack, which costs less than following a block of its own.
# So what programs keep, such as labels, takes no room in the channel.
MIN_BLOCK_BYTES = 256 << 10
ALIGNMENT = 64
HEADER = struct.Struct("QQ")  # where the two pickles start

# A block's token, an offset in the pack, or None for a handle; and the size.
Piece = tuple[Token | int | None, int]
# A piece's index, and what lies in it. For a tensor: its dtype, shape, strides and offset, which is
# None if the tensor is direct. For an array: NumPy's dtype, the shape, None, and the order. For a
# whole storage, or a handle: four times None.
Item = tuple[int, Any, Any, Any, Any]


class Contents(NamedTuple):
    pieces: list[Piece]
    items: list[Item]
    handles: bytes  # a pickle of them, by their pieces' indexes; or empty
    is_simple: bool  # once its direct tensors are in place, nothing is left to pin or to move
    why_slow: str | None


class Ticket(NamedTuple):
    token: Token
    has_handles: bool


def ticket_in(thing: Any) -> Ticket | None:
    """The stock iterators keep a worker's result in tuples, with things of their own."""
    if type(thing) is tuple:
        return next(filter(None, map(ticket_in, thing)), None)
    return thing if type(thing) is Ticket else None
