import numpy as np
import pytest
import torch

import pinpool
from runtime import KIB, MIB, DeviceArray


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


@pytest.mark.gpu
def test_a_download_follows_pytorchs_current_stream(pool):
    host = torch.empty(5 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        device = torch.zeros_like(host, device="cuda")
        torch.cuda._sleep(10**8)
        device += 1
        pool.download(host, device)
    assert host.eq(1).all()


@pytest.mark.gpu
def test_a_download_follows_cupys_current_stream(pool):
    cupy = pytest.importorskip("cupy")
    host = np.empty((5, MIB), np.uint8)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        device = cupy.zeros(host.shape, host.dtype)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)
        device.data.memset_async(1, host.nbytes)
        pool.download(host, device)
    assert (host == 1).all()
