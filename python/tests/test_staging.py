import bz2
import gzip
import io
import os
import tempfile
import types
import zipfile

import numpy as np
import pytest
import torch

import pinpool
from runtime import CUPYS_RUNTIME, KIB, MIB, TWO_GPUS, DeviceArray, keep_busy, run_python


@pytest.mark.parametrize("size", [1, 4 * KIB + 1, 40 * MIB + 3])
def test_bytes_go_there_and_back(pool, stream, size):
    sent, device, back = np.random.default_rng(size).bytes(size), DeviceArray(size), bytearray(size)
    pool.upload(device, sent, stream)
    assert device.read() == sent
    pool.download(back, device.address)
    assert back == sent


def test_tensors_and_dates_are_host_memory(pool):
    device, tensor = DeviceArray(64), torch.arange(32).bfloat16()
    dates = np.zeros((2, 4), "M8[s]")
    pool.upload(device, tensor)
    pool.download(dates, device)
    assert dates.tobytes() == tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("direct", [False, True])
def test_a_file_is_uploaded(pool, tmp_path, direct):
    path, content = tmp_path / "weights", np.random.default_rng(0).bytes(3 * MIB)
    path.write_bytes(content)
    device = DeviceArray(MIB)
    pool.upload_file(device, path, offset=5, direct=direct)
    assert device.read() == content[5 : 5 + MIB]
    with path.open("rb") as file:
        pool.upload_file(device.address, file, size=10)
        assert device.read() == content[:10] + content[15 : 5 + MIB]
        with pytest.raises(OSError, match="of 1048576 bytes arrived"):
            pool.upload_file(device, file.fileno(), offset=3 * MIB - 1)
    with pytest.raises(ValueError, match="do not fit"):
        pool.upload_file(device, path, size=MIB + 1)


def compressed(module, mode="rb"):
    def make(path, content):
        path.write_bytes(module.compress(content))
        return module.open(path, mode)

    return make


def zipped(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights", content)
    return zipfile.ZipFile(path).open("weights")


def unflushed(make):
    def write(path, content):
        file = make()
        file.write(content[:-100])
        file.write(content[-100:])
        return file

    return write


class Inverted(io.FileIO):
    def __init__(self, path, content):
        path.write_bytes(bytes(255 - byte for byte in content))
        super().__init__(path)

    def read(self, size):
        return bytes(255 - byte for byte in super().read(min(size, 1000)))


FILE_OBJECTS = {
    "gzip": compressed(gzip),
    "gzip as text": compressed(gzip, "rt"),
    "bz2": compressed(bz2),
    "buffered gzip": lambda *both: io.BufferedReader(compressed(gzip)(*both)),
    "zip": zipped,
    "memory": lambda path, content: io.BytesIO(content),
    "subclass": Inverted,
    "unflushed": unflushed(tempfile.TemporaryFile),
    "named": unflushed(tempfile.NamedTemporaryFile),
}


@pytest.mark.parametrize("make", FILE_OBJECTS.values(), ids=FILE_OBJECTS)
def test_a_file_object_gives_what_it_reads_from_an_absolute_offset(pool, tmp_path, make):
    content, device = np.random.default_rng(0).bytes(20000), DeviceArray(19993)
    with make(tmp_path / "weights", content) as file:
        position = file.tell() or file.seek(3)
        pool.upload_file(device, file, offset=7)
        assert (device.read(), file.tell()) == (content[7:], position)
        with pytest.raises(pinpool.IOError, match="19992 of 19993 bytes arrived"):
            pool.upload_file(device, file, offset=8)


def test_an_object_with_only_a_descriptor_or_with_no_position(pool, tmp_path):
    (tmp_path / "weights").write_bytes(b"12345678")
    device = DeviceArray(8)
    with open(tmp_path / "weights", "rb") as file:
        pool.upload_file(device, types.SimpleNamespace(fileno=file.fileno))
        with pytest.raises(pinpool.InvalidError, match="cannot seek"):
            pool.upload_file(device, types.SimpleNamespace(fileno=file.fileno, read=file.read))
    assert device.read() == b"12345678"


class ArrayOf:
    """As CuPy's arrays do, it names a default stream, or the current GPU's current one."""

    def __init__(self, tensor, stream):
        self._tensor, self._stream = tensor, stream

    @property
    def __cuda_array_interface__(self):
        stream = self._stream() if callable(self._stream) else self._stream
        return {**self._tensor.__cuda_array_interface__, "version": 3, "stream": stream}


@pytest.mark.simulator(TWO_GPUS)
@pytest.mark.parametrize("size", [KIB, 13 * MIB])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.data_ptr(),
        lambda tensor: ArrayOf(tensor, None),
        lambda tensor: ArrayOf(tensor, 1),
        lambda tensor: ArrayOf(tensor, 2),
        lambda tensor: ArrayOf(tensor, lambda: torch.cuda.current_stream().cuda_stream or 1),
    ],
    ids=["tensor", "address", "no stream", "legacy", "per thread", "current"],
)
def test_a_transfer_follows_the_stream_of_the_arrays_own_gpu(pool, tmp_path, wrap, size):
    def fill_late(value):
        source = torch.full((size,), value, dtype=torch.uint8).pin_memory()
        with torch.cuda.device(1):
            keep_busy(torch.cuda.current_stream(), 0.05)
            tensor.copy_(source, non_blocking=True)

    tensor, host = torch.empty(size, dtype=torch.uint8, device="cuda:1"), bytearray(size)
    (tmp_path / "weights").write_bytes(b"\4" * size)
    with torch.cuda.stream(torch.cuda.Stream(0)):
        fill_late(1)
        pool.download(host, wrap(tensor))
        assert host == b"\1" * size
        fill_late(2)
        pool.upload(wrap(tensor), b"\3" * size)
        assert tensor.cpu().eq(3).all()
        fill_late(2)
        pool.upload_file(wrap(tensor), tmp_path / "weights", size=size)
        assert tensor.cpu().eq(4).all()
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize("confined", [False, True])
def test_openmps_binding_leaves_staging_its_threads_and_taskset_does_not(confined):
    program = f"""
        import os
        allowed = sorted(os.sched_getaffinity(0))[: {1 if confined else 2}]
        os.sched_setaffinity(0, allowed)
        import pinpool, runtime, torch
        assert len(os.sched_getaffinity(0)) == 1
        pinpool.default_pool().upload(runtime.DeviceArray(16 << 20), bytes(16 << 20))
        helpers = [id for id, name in runtime.thread_names().items() if "pinpool-copy" in name]
        print([sorted(os.sched_getaffinity(helper)) == allowed for helper in helpers])
        assert len(os.sched_getaffinity(0)) == 1
    """
    said = run_python(program, env={**os.environ, "OMP_PROC_BIND": "true"})
    assert said == ("[]\n" if confined else "[True]\n")


def test_unfit_memory_is_refused(pool):
    device = DeviceArray(8)
    refusals = [
        (pool.upload, device, bytes(9), "9 bytes"),
        (pool.upload, device, np.zeros(16, np.uint8)[::2], "contiguous"),
        (pool.upload, device, torch.zeros(2, 4, dtype=torch.uint8).T, "contiguous"),
        (pool.upload, device, np.array([None]), "Python objects"),
        (pool.upload, torch.zeros(2), bytes(8), "must be on cuda"),
        (pool.download, bytes(8), device, "read-only"),
    ]
    for call, target, source, message in refusals:
        with pytest.raises(pinpool.InvalidError, match=message):
            call(target, source)
    with pytest.raises(TypeError, match="device memory is"):
        pool.upload(bytearray(8), bytes(8))
    device.__cuda_array_interface__.update(shape=(4,), strides=(2,))
    with pytest.raises(ValueError, match="contiguous"):
        pool.upload(device, bytes(4))


def test_a_capture_is_refused_and_survives(pool, stream):
    device = DeviceArray(8)
    with stream.capturing() as destroy_graph, pytest.raises(pinpool.UnsupportedError):
        pool.upload(device, bytes(8), stream)
    destroy_graph()


def test_a_download_follows_pytorchs_current_stream(pool):
    host = torch.empty(5 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        device, ones = torch.zeros_like(host).cuda(), torch.ones_like(host).cuda()
        keep_busy(torch.cuda.current_stream(), 0.1)
        device.copy_(ones)
        pool.download(host, device)
    assert host.eq(1).all()


@pytest.mark.gpu(CUPYS_RUNTIME)
def test_a_download_follows_cupys_current_stream(pool):
    cupy = pytest.importorskip("cupy")
    host = np.empty((5, MIB), np.uint8)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        device = cupy.zeros(host.shape, host.dtype)
        keep_busy(stream.ptr, 0.1)
        device.data.memset_async(1, host.nbytes)
        pool.download(host, device)
    assert (host == 1).all()
