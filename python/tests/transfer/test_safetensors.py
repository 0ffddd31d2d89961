"""load_safetensors, against the format's own library."""

import json
import os
import resource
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
        with pytest.raises(ValueError, match=r"but no index|but variants"):
            load_safetensors(tmp_path)
    index = write_index(tmp_path, shards).rename(
        tmp_path / f"model.safetensors.index{variant}.json"
    )
    assert list(load_safetensors(index)) == ["a", "b"]


def test_fake_tensors_are_not_written_to(tmp_path):
    save_file({"a": torch.ones(9)}, tmp_path / "file")
    with torch._subclasses.FakeTensorMode(), pytest.raises(pinpool.UnsupportedError):
        load_safetensors(tmp_path / "file", "cpu")


def make_folder(folder, names):
    """Each checkpoint has one tensor, which is named after it."""
    for name in names.split():
        if not name.endswith(".json"):
            save_file({name: torch.ones(1)}, folder / name)
            continue
        stem, _, variant = name.removesuffix(".json").partition(".safetensors.index")
        shard = f"{stem}{variant}-00001-of-00002.safetensors"
        save_file({name: torch.ones(1)}, folder / shard)
        (folder / name).write_text(json.dumps({"weight_map": {name: shard}}))


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors model.safetensors.index.ema.json",
        "model.safetensors model.fp16.safetensors adapter_model.safetensors pytorch_model.bin",
        "model.safetensors optimizer.safetensors.index.json model-00001-of-00003.safetensors",
        "model.safetensors.index.json consolidated.safetensors model.safetensors.index.fp16.json",
        "model.safetensors.index.json model-00001-of-00003.safetensors",
        "diffusion_pytorch_model.safetensors diffusion_pytorch_model.non_ema.safetensors",
        "diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.ema.safetensors",
        "llama-3.1.safetensors optimizer.safetensors.index.json",
        "weights.safetensors.index.json weights.safetensors.index.ema.json",
        "model-00001-of-00001.safetensors",
    ],
)
def test_a_folder_gives_its_default_weights(tmp_path, names):
    make_folder(tmp_path, names)
    assert [*load_safetensors(tmp_path)] == names.split()[:1]


@pytest.mark.parametrize(
    "names",
    [
        "model.ema.safetensors",
        "model.safetensors.index.ema.json model.fp16.safetensors",
        "optimizer.safetensors.index.json",
        "model.safetensors model.safetensors.index.json",
        "model.safetensors diffusion_pytorch_model.safetensors",
        "ema.safetensors.index.json weights.safetensors",
        "ema.safetensors pytorch_model.bin",
        "model.fp16.safetensors value_head.safetensors",
        "adapter_model.fp16.safetensors",
        "weights.ema.safetensors",
        "adam_optimizer.safetensors",
    ],
)
def test_a_folder_without_clear_default_weights_is_refused(tmp_path, names):
    make_folder(tmp_path, names)
    with pytest.raises(pinpool.InvalidError, match="name one of") as error:
        load_safetensors(tmp_path)
    assert all(name in str(error.value) for name in names.split())


def test_an_index_with_no_shard_left_is_passed_over_and_a_pipeline_refused(tmp_path):
    make_folder(tmp_path, "model.safetensors")
    write_index(tmp_path, {"a": "model-00001-of-00002.safetensors"})
    assert [*load_safetensors(tmp_path)] == ["model.safetensors"]
    (pipeline := tmp_path / "pipeline").mkdir()
    make_folder(pipeline, "lora.safetensors")
    (pipeline / "model_index.json").write_text("{}")
    with pytest.raises(pinpool.InvalidError, match="subfolders"):
        load_safetensors(pipeline)


def test_an_index_may_name_the_one_file_beside_it_and_a_config_another(tmp_path):
    make_folder(tmp_path, "model.safetensors mine.safetensors")
    write_index(tmp_path, {"model.safetensors": "model.safetensors"})
    assert [*load_safetensors(tmp_path)] == ["model.safetensors"]
    (tmp_path / "config.json").write_text('{"transformers_weights": "mine.safetensors"}')
    assert [*load_safetensors(tmp_path)] == ["mine.safetensors"]


@pytest.mark.parametrize("name", ["~model.safetensors", "~root", "~"])
def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch, name):
    make_folder(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    assert [*load_safetensors(name)] == [name]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_every_dtype_loads_in_deterministic_mode(tmp_path, device):
    kinds = [getattr(torch, name) for name in filter(vars(torch).get, DTYPES.split())]
    tensors = {str(kind): torch.ones(8, dtype=torch.uint8).view(kind) for kind in kinds}
    save_file(tensors, tmp_path / "all")
    torch.use_deterministic_algorithms(True)
    try:
        loaded = load_safetensors(tmp_path / "all", device)
    finally:
        torch.use_deterministic_algorithms(False)
    check(loaded, tensors, device)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("how", ["renamed", "overwritten", "renamed with no spare descriptor"])
def test_a_header_never_meets_another_files_data(tmp_path, sharded, monkeypatch, device, how):
    index = write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    save_file({"b": torch.zeros(5), "c": torch.zeros(5)}, new := tmp_path / "new", {"step": "10"})
    shard, empty = tmp_path / "2.safetensors", torch.empty

    def replace_first(*arguments, **keywords):
        if new.exists() and how == "overwritten":
            shard.write_bytes(new.read_bytes())
            new.unlink()
        elif new.exists():
            new.rename(shard)
        return empty(*arguments, **keywords)

    monkeypatch.setattr(torch, "empty", replace_first)
    if how == "renamed":
        check(load_safetensors(index, device), sharded, device)
    else:
        monkeypatch.setattr(resource, "getrlimit", lambda _: (2 if "spare" in how else 9999, 0))
        with pytest.raises(pinpool.IOError, match=r"2\.safetensors: it was changed"):
            load_safetensors(index, device)
    assert not new.exists()


def test_there_may_be_more_shards_than_descriptors(tmp_path):
    limits, most = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/proc/self/fd")) + 20
    tensors = {str(number): torch.tensor(number) for number in range(most)}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / name)
    index = write_index(tmp_path, {name: name for name in tensors})
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        loaded = load_safetensors(index, "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    check(loaded, tensors, "cpu")


@pytest.mark.parametrize("keys", [["c", "c"], "c", iter("c"), {"c": 1}, lambda name: name > "b"])
def test_a_part_needs_only_its_own_shards(tmp_path, sharded, keys):
    write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"})
    (tmp_path / "1.safetensors").unlink()
    check(load_safetensors(tmp_path, keys=keys), {"c": sharded["c"]})
    assert load_safetensors(tmp_path, keys=[]) == {}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_part_reads_only_its_own_bytes(tmp_path, device):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    tensors = {name: torch.rand(1 << 20 if name == "b" else 99) for name in "abc"}
    save_file(tensors, tmp_path / "file")
    load_safetensors(tmp_path / "file", device, keys="a")
    before = bytes_read()
    loaded = load_safetensors(tmp_path / "file", device, keys=["a", "c"])
    assert bytes_read() - before < tensors.pop("b").nbytes // 4
    check(loaded, tensors, device)


def test_a_missing_key_is_named(tmp_path, sharded):
    index = write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    for path in (index, tmp_path / "1.safetensors"):
        with pytest.raises(pinpool.InvalidError, match="no tensor named 'head', 'tail'"):
            load_safetensors(path, keys=["a", "tail", "head"])
    with pytest.raises(TypeError, match="not int"):
        load_safetensors(index, keys=[1])
