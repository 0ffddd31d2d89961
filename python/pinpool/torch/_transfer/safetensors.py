"""The header of a safetensors file: 8 bytes of length, then JSON with each tensor's place."""

import json
import reprlib
from typing import Any, NamedTuple

import torch

from pinpool._errors import InvalidError
from pinpool.torch._transfer.open_file import OpenFile

MAX_HEADER_BYTES = 100_000_000  # the format's limit
_MAX_TENSOR_BYTES = 2**63 - 1

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    start: int  # in the file
    size: int
    name: str
    dtype: torch.dtype
    shape: list[int]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{reprlib.repr(key)} occurs twice")
        fields[key] = value
    return fields


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidError(f"{what} is not a JSON object")
    return parsed


def _are_sizes(numbers: object) -> bool:
    return isinstance(numbers, list) and all(type(n) is int and n >= 0 for n in numbers)


def _entry(name: str, fields: Any, data_start: int) -> Entry:
    what = f"tensor {name[:200]!r}"
    if not isinstance(fields, dict):
        raise InvalidError(f"{what} is not a JSON object")
    kind, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    dtype = getattr(torch, _DTYPES.get(kind, ""), None) if isinstance(kind, str) else None
    if dtype is None:
        raise InvalidError(f"{what} has the dtype {reprlib.repr(kind)}, which PyTorch lacks")
    if shape is None or not _are_sizes(shape):
        raise InvalidError(f"{what} has the shape {reprlib.repr(shape)}")
    if offsets is None or not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise InvalidError(f"{what} has the data_offsets {reprlib.repr(offsets)}")
    if kind == "F4":  # PyTorch's element is a pair
        if not shape or shape[-1] % 2:
            raise InvalidError(f"{what} is F4, so its last length must be even")
        shape = [*shape[:-1], shape[-1] // 2]
    needed = dtype.itemsize
    for length in filter(None, shape):
        if (needed := needed * length) > _MAX_TENSOR_BYTES:
            raise InvalidError(f"{what} has the shape {reprlib.repr(shape)}, which is too large")
    needed *= all(shape)
    if needed != offsets[1] - offsets[0]:
        raise InvalidError(
            f"{what} needs {needed} bytes for its shape and dtype, but its data_offsets are "
            f"{reprlib.repr(offsets)}"
        )
    return Entry(data_start + offsets[0], needed, name, dtype, shape)


def _header_size(start: bytes, file_size: int) -> int:
    if len(start) < 8:
        raise InvalidError(f"it is cut short: it has {len(start)} bytes")
    size = int.from_bytes(start[:8], "little")
    if size > MAX_HEADER_BYTES:
        is_zip = start.startswith(b"PK\3\4")
        raise InvalidError(
            f"its header would have {size} bytes, over the format's limit of {MAX_HEADER_BYTES}"
            + ("; it is a ZIP archive, as torch.save writes" if is_zip else "")
        )
    if 8 + size > file_size:
        raise InvalidError(f"it is cut short: it has {file_size} bytes, and its header {size}")
    return size


def read_header(file: OpenFile) -> list[Entry]:
    """Gives the tensors in the file's order. Together they fill the rest of it exactly."""
    file_size = file.size
    end = 8 + _header_size(file.read_start(32), file_size)
    header = parse_object(file.read_start(end)[8:], "its header")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())
    ):
        raise InvalidError("its __metadata__ does not map strings to strings")
    entries = [_entry(name, fields, end) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.start, entry.size))
    for entry in entries:
        if entry.start != end:
            fault = "overlaps the one before it" if entry.start < end else "leaves a gap before it"
            raise InvalidError(f"tensor {entry.name[:200]!r} {fault}")
        end += entry.size
    if end != file_size:
        fault = "is cut short" if end > file_size else "has bytes that no tensor owns"
        raise InvalidError(f"it {fault}: it has {file_size} bytes, and its header describes {end}")
    return entries
