"""load_safetensors, against the format's own library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import pinpool
from pinpool.torch import load_safetensors
from runtime import SIMULATED

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def bytes_of(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


def check(ours, theirs, device="cuda"):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        other = theirs[name]
        assert (tensor.device.type, tensor.dtype, tensor.shape) == (
            device,
            other.dtype,
            other.shape,
        )
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert not tensor.numel() or bytes_of(tensor).equal(bytes_of(other))


def downloaded(model):
    if os.environ.get("PINPOOL_OFFLINE"):
        pytest.skip("PINPOOL_OFFLINE is set, and the checkpoint is a download")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "model.safetensors")).parent


@pytest.mark.parametrize("model", ["openai-community/gpt2", "timm/resnet50.a1_in1k"])
def test_a_real_checkpoint_loads(model):
    folder = downloaded(model)
    ours, theirs = load_safetensors(folder), load_file(folder / "model.safetensors")
    check(ours, theirs)
    assert list(ours) == list(theirs)


@pytest.mark.slow
def test_the_example_saves_the_state_after_its_first_step(tmp_path):
    example, folder = Path(__file__).parents[3] / "examples/checkpoint.py", tmp_path / "weights"
    weights = pytest.importorskip("torchvision").models.resnet50().state_dict()
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    device = "cpu" if SIMULATED else "cuda"  # the simulator runs no kernels
    subprocess.run([sys.executable, example, folder, tmp_path / "saved", device], check=True)
    saved = torch.load(tmp_path / "saved")
    assert saved["model"]["bn1.num_batches_tracked"] == saved["optimizer"]["state"][0]["step"] == 1
    assert 0 < (saved["model"]["fc.weight"] - weights["fc.weight"]).abs().max() < 1.5e-5


@pytest.mark.parametrize("device", ["cuda", 0, "cpu"])
def test_every_dtype_and_shape_loads(tmp_path, device):
    tensors = {'ünï"code': torch.tensor(3), "none": torch.empty(4, 0), "odd": torch.rand(3).half()}
    for name in filter(vars(torch).get, DTYPES.split()):  # which older releases lack in part
        tensors[name] = torch.randint(2, (3, 40), dtype=torch.uint8).view(getattr(torch, name))
    save_file(tensors, tmp_path / "all", metadata={"format": "pt"})
    check(
        load_safetensors(tmp_path / "all", device),
        load_file(tmp_path / "all"),
        str(device or "cuda"),
    )


def file_of(header, data=b"12345678"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, end=8, **changes):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end], **changes}


@pytest.mark.parametrize(
    "content",
    [
        file_of({}, b""),
        file_of({"__metadata__": None, "a": entry()}),
        file_of(json.dumps({"a": entry(unknown=1)}).encode() + b"   "),
        file_of({"late": entry(3, 8), "empty": entry(3, 3), "early": entry(0, 3)}),
    ],
)
def test_unusual_but_valid_files_load(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    check(load_safetensors(tmp_path / "file"), load_file(tmp_path / "file"))


DAMAGED = [
    (b"", "cut short"),
    (file_of({"a": entry()})[:20], "cut short"),
    (file_of({"a": entry()})[:-1], "cut short"),
    (file_of({"a": entry(0, 2**50)}), "cut short"),
    (file_of({"a": entry()}) + b"9", "no tensor owns"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
    ((100_000_001).to_bytes(8, "little") + b"{}", "over the format's limit"),
    (b"PK\3\4\0\0\x08\x08" + bytes(99), "torch.save"),
    (file_of(b"{\xff}"), "not valid JSON"),
    (file_of(b"[" * 200_000), "not valid JSON"),
    (file_of([]), "not a JSON object"),
    (file_of({"a": 1}), "'a' is not a JSON object"),
    (file_of({"__metadata__": {"n": 1}, "a": entry()}), "__metadata__"),
    (file_of({"a": entry(dtype="F128")}), "dtype 'F128'"),
    (file_of({"a": entry(dtype=["U8"])}), "dtype"),
    (file_of({"a": entry(dtype="F4", shape=[16, 1])}), "even|PyTorch lacks"),
    (file_of({"a": entry(shape=[-2, -4])}), "shape"),
    (file_of({"a": entry(shape=[8.0])}), "shape"),
    (file_of({"a": entry(shape=[9])}), "needs 9 bytes"),
    (file_of({"a": entry(shape=[2**62] * 100_000)}), "too large"),
    (file_of({"a": entry(data_offsets=[8, 0])}), "data_offsets"),
    (file_of({"a": entry(data_offsets=[0, 8, 8])}), "data_offsets"),
    (file_of({"a": entry(0, 5), "b": entry(4, 8)}), "'b' overlaps"),
    (file_of({"a": entry(0, 3), "b": entry(4, 8)}), "'b' leaves a gap"),
]


@pytest.mark.parametrize(("content", "cause"), DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_is_refused_before_any_allocation(tmp_path, monkeypatch, content, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises((SafetensorError, RuntimeError, AttributeError)):  # the last for a dtype
        load_file(path)
    monkeypatch.delattr(torch, "empty")
    with pytest.raises(pinpool.InvalidError, match=f"^{path}: .*{cause}"):
        load_safetensors(tmp_path)


def test_a_repeated_name_and_a_pipe_are_refused(tmp_path):
    fields = json.dumps(entry())
    (tmp_path / "file").write_bytes(file_of(f'{{"a": {fields}, "a": {fields}}}'.encode()))
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("file", "'a' occurs twice"), ("pipe", "not a regular file")]:
        with pytest.raises(ValueError, match=cause):
            load_safetensors(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_safetensors(tmp_path / "absent")


def write_index(folder, shards):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}), encoding="utf-8-sig")
    return index


@pytest.fixture
def sharded(tmp_path):
    tensors = {name: torch.rand(5) for name in "abc"}
    save_file({"a": tensors["a"], "b": torch.zeros(5)}, tmp_path / "1.safetensors")
    save_file({"b": tensors["b"], "c": tensors["c"]}, tmp_path / "2.safetensors")
    return tensors


def test_shards_load_by_their_index_or_folder(tmp_path, sharded, monkeypatch):
    with pytest.raises(ValueError, match=r"name one of 1\.safetensors, 2\.safetensors"):
        load_safetensors(tmp_path)
    index = write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (index, str(tmp_path), "~"):
        check(load_safetensors(path), sharded)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ValueError, match="no single checkpoint"):
        load_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ({"c": "1.safetensors"}, r"1\.safetensors: it lacks the tensor 'c'"),
        ({"a": "../1.safetensors"}, "outside"),
        ({"a": "/1.safetensors"}, "outside"),
        ({"a": "1.safetensors", "z": "3.safetensors"}, r"No such file.*3\.safetensors"),
        (["1.safetensors"], "weight_map"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, sharded, monkeypatch, shards, cause):
    monkeypatch.delattr(torch, "empty")
    with pytest.raises((pinpool.InvalidError, FileNotFoundError), match=cause):
        load_safetensors(write_index(tmp_path, shards))


@pytest.mark.parametrize("variant", ["", ".fp16"])
def test_half_a_download_is_not_taken_for_the_whole(tmp_path, variant):
    shards = {
        name: f"model{variant}-0000{n}-of-00002.safetensors" for n, name in [(1, "a"), (2, "b")]
    }
    for name, shard in shards.items():
        save_file({name: torch.ones(1)}, tmp_path / shard)
        with pytest.raises(ValueError, match="but no index"):
            load_safetensors(tmp_path)
    write_index(tmp_path, shards).rename(tmp_path / f"model.safetensors.index{variant}.json")
    assert list(load_safetensors(tmp_path)) == ["a", "b"]


def test_fake_tensors_are_not_written_to(tmp_path):
    save_file({"a": torch.ones(9)}, tmp_path / "file")
    with torch._subclasses.FakeTensorMode(), pytest.raises(pinpool.UnsupportedError):
        load_safetensors(tmp_path / "file", "cpu")
