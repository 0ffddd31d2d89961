"""Makes every native call many times. It needs no other package, so any Python can run it.

Before Python 3.12 the constants have reference counts, and a process dies when one reaches 0.
"""

import struct
import sys
import tempfile

import pinpool
from pinpool import _native
from runtime import DeviceArray

ROUNDS = 50
unused = {name for name, thing in vars(_native).items() if type(thing) is type(len)}


def call(name, *arguments):
    unused.discard(name)
    return getattr(_native, name)(*arguments)


def use_pool(pool, device, file):
    buffer, host = call("alloc", pool, pinpool.Buffer, 5, 0, 0), bytearray(5)
    call("gather", buffer.address, [call("address_of", b"works")], 5)
    call("push_device_of", device)
    call("upload", pool, device, buffer.address, 5, 0)
    call("download", pool, call("address_of", host), device, 5, 0)
    call("upload_file", pool, device, file.fileno(), 0, 5, False, 0)
    call("upload_batch", pool, struct.pack("3Q", device, buffer.address, 5), True, 0)
    call("upload_file_batch", pool, file.fileno(), struct.pack("3Q", device, 0, 5), 0)
    call("download_batch", pool, struct.pack("3Q", buffer.address, device, 5), False, 0)
    call("copy_pieces", struct.pack("3Q", buffer.address, call("address_of", b"works"), 5))
    assert [*map(len, call("alloc_batch", pool, struct.pack("2Q", 5, 6)))] == [5, 6]
    call("pop_device")
    call("record", buffer.address, 0)
    call("wait_for_uses", buffer.address, -1)
    assert host == call("read_bytes", buffer.address, 5) == b"works"
    assert call("fence_is_over", pool, call("record_fence", pool, 0)) in (False, True)
    assert call("pool_stats", pool) and call("report", pool, True)
    call("reserve", pool, 0, None)
    assert call("describe", pool)[0] == "hostalloc"
    call("watch_streams", struct.pack("Pq", 0, 0))
    registration = _native.Handle()
    call("register_memory", registration, pool, call("address_of", host), 5, False, host)
    call("close_handle", registration)
    call("register_memory", _native.Handle(), pool, call("address_of", host), 5, False, host)
    call("close_leftovers", True)
    call("synchronize")
    call("freeze_in_next_child", int)
    assert call("child_runs", 0, call("fork_epoch")) is False
    call("trim", pool, 0)
    call("reset_peak", pool)
    call("cancel_waits", pool)


def use_channel(pool):
    channel, producer, dropped = _native.Handle(), _native.Handle(), set()
    call("open_producer", producer, call("open_channel", channel, pool, 0))
    call("give_back", producer, call("take", producer, 100, False, dropped).address)
    token = call("publish", producer, call("take", producer, 100, True, dropped).address)
    block = call("claim", channel, token)
    assert call("is_pinned", block) and not call("pin", channel, block)
    call("make_storage", block)
    call("trim_at_each_free", channel, 0)
    del block
    call("trim_channel", channel, 0)
    call("discard", channel, 0)
    assert call("channel_stats", channel)
    call("close_handle", producer)
    call("close_handle", channel)


def use_everything(device, file):
    pool = _native.Handle()
    call("open_pool", pool, None, False)
    use_pool(pool, device, file)
    use_channel(pool)
    call("close_handle", pool)
    if sys.version_info < (3, 12):
        sys._clear_type_cache()  # whose empty entries refer to None
    return [sys.getrefcount(constant) for constant in (None, True, False)]


with tempfile.TemporaryFile(buffering=0) as file:
    file.write(b"works")
    device = DeviceArray(5).address
    counts = [use_everything(device, file) for _ in range(ROUNDS)]
assert not unused, unused
drift = [abs(last - second) for second, last in zip(counts[1], counts[-1], strict=True)]
if sys.version_info < (3, 12):
    assert max(drift) < ROUNDS // 2, f"None, True and False lost or gained {drift} references"
