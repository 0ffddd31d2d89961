"""Which files of a folder are its checkpoint, as transformers and diffusers name them."""

import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pinpool._errors import InvalidError
from pinpool.torch._transfer.open_file import OpenFile, naming
from pinpool.torch._transfer.safetensors import MAX_HEADER_BYTES, parse_object

_STEM = "(model|diffusion_pytorch_model)"
_INDEX = re.compile(r"\.safetensors(\.[^.]+)?\.index(\.[^.]+)?\.json$")
_DEFAULT = re.compile(rf"{_STEM}\.safetensors(\.index\.json)?$")
_DEFAULT_AS_PICKLE = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?$")
_ONE_OF_MANY = re.compile(r"-\d+-of-(?!0*1\D)\d+(\.[^.]+)?\.safetensors$")
_DEFAULT_SHARD = re.compile(rf"{_STEM}(\.safetensors)?-\d+-of-\d+\.safetensors$")
_DEFAULT_VARIANT = re.compile(rf"{_STEM}((-\d+-of-\d+)?\.(?!safetensors)|\..*\.json$)")
_NOT_THE_WEIGHTS = re.compile(
    r"(^|[-_.])optim(izer)?s?[-_.\d]"
    r"|^(adapter|pytorch)_model(-\d+-of-\d+)?\.(?!safetensors)"  # a variant
    r"|\.(b?fp?\d+|(non_)?ema)[-.]"
    r"|\.safetensors\.(index\.[^.]+|[^.]+\.index)\.json$"  # a variant's index
)

Shards = dict[str, Path]  # the file of each tensor


def _read_json(path: Path) -> dict[str, Any]:
    with closing(OpenFile(path)) as file:
        if file.size > MAX_HEADER_BYTES:
            raise InvalidError(f"it may have at most {MAX_HEADER_BYTES} bytes")
        return parse_object(file.read_start(file.size), "it")


def _beside(path: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise InvalidError(f"the file {name!r} is outside its folder")
    return path.parent / name


def _read_index(index: Path) -> Shards:
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InvalidError("it has no weight_map from tensors' names to files' names")
    paths = {name: _beside(index, name) for name in set(shards.values())}
    return {tensor: paths[name] for tensor, name in shards.items()}


def _with_shards(path: Path) -> tuple[Path, Shards | None]:
    with naming(path):
        return path, _read_index(path) if path.suffix == ".json" else None


def _named_in_config(folder: Path) -> Path | None:
    name, config = None, folder / "config.json"
    with suppress(OSError, InvalidError):  # it is not transformers' then
        name = _read_json(config).get("transformers_weights")
    with naming(config):
        return _beside(config, name) if isinstance(name, str) else None


def _refusal(folder: Path, fault: str, names: list[str]) -> InvalidError:
    listed = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
    return InvalidError(f"{folder}: the folder {fault}; name one of {listed}")


def _candidates(folder: Path) -> list[str]:
    """The default weights if there are any, and otherwise all that could be weights."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [*filter(_INDEX.search, names)]
    found = indexes + [name for name in names if name.endswith(".safetensors")]
    if not found:
        raise InvalidError(f"{folder}: the folder has no .safetensors file")
    if defaults := [*filter(_DEFAULT.match, found)]:
        return defaults
    if shards := [*filter(_DEFAULT_SHARD.match, found)]:
        return shards
    whole = [name for name in found if not _ONE_OF_MANY.search(name)] or found
    for pickle in filter(_DEFAULT_AS_PICKLE.match, names):
        raise _refusal(folder, f"has its default weights in {pickle}, not as safetensors", whole)
    if "model_index.json" in names:
        raise _refusal(folder, "is a pipeline, whose models are in its subfolders", whole)
    others = [name for name in found if not _NOT_THE_WEIGHTS.search(name)]
    if others and not any(map(_DEFAULT_VARIANT.match, found)):
        return others
    raise _refusal(folder, "has no default weights, but variants or an optimizer's state", whole)


def _has_no_shard_left(shards: Shards | None) -> bool:
    return shards is not None and not any(map(Path.exists, {*shards.values()}))


def find_checkpoint(path: Path) -> tuple[Path, Shards | None]:
    """Gives a file; or an index, with its shards."""
    if not path.is_dir():
        return _with_shards(path)
    if named := _named_in_config(path):
        return _with_shards(named)
    found = dict(_with_shards(path / name) for name in _candidates(path))
    # transformers leaves the index behind when it saves one file in place of shards.
    whole = {file: shards for file, shards in found.items() if not _has_no_shard_left(shards)}
    found = whole or found
    listed = {shard for shards in found.values() for shard in (shards or {}).values()}
    names = [file.name for file in found if file not in listed]
    for shard in filter(_ONE_OF_MANY.search, names):
        if not listed:
            raise InvalidError(f"{path}: the folder has the shard {shard}, but no index")
    names = [name for name in names if not _ONE_OF_MANY.search(name)]  # an older save's
    if len(names) != 1:
        raise _refusal(path, "has no single checkpoint or index", names)
    return path / names[0], found[path / names[0]]
