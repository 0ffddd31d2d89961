"""Runs generated loaders beside the stock one, and compares all that a program can see.

Usage: differential.py MODE FIRST_SEED COUNT. The modes are plain, pinned, device and patched. It
uses only public names, so that it runs on any release.
"""

import collections
import contextlib
import dataclasses
import hashlib
import io
import random
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch.utils import data

import generated
import pinpool.torch
from runtime import SIMULATED

LENGTH = 12


class Seeds(data.Dataset):
    """Also the collate_fn. A sample is a seed, or is for default_collate."""

    def __init__(self, seed, *, is_custom, kernels):
        self.seed, self.is_custom, self.kernels = seed, is_custom, kernels
        self.table = torch.arange(90000.0).view(30, -1).share_memory_()

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if (self.seed % 5, index) == (0, 4):
            raise KeyError("a broken sample")
        return self.seed * LENGTH + index if self.is_custom else generated.sample(self.seed, index)

    def __call__(self, seeds):
        seed = seeds[0] if isinstance(seeds, list) else seeds
        return generated.Maker(seed, self.table, kernels=self.kernels).batch()


class Streamed(data.IterableDataset):
    """The first worker ends long before the others."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.rows.__getitem__, range(2 if worker and worker.id == 0 else LENGTH))


def _digest(array):
    return hashlib.sha1(np.ascontiguousarray(array).data).hexdigest()[:8]


class Description(list):
    """A line for each part. Things that are one object, or share a storage, get one number."""

    def __init__(self, batch):
        self._numbers, self._kept = {}, []
        self.add("batch", batch)
        with contextlib.suppress(RuntimeError), io.BytesIO() as file:  # two types on one storage
            torch.save([each for each in self._kept if isinstance(each, torch.Tensor)], file)
            self.append(f"torch.save writes {file.tell() // 4096} pages")

    def _number(self, key):
        return self._numbers.setdefault(key, len(self._numbers))

    def _tensor(self, tensor):
        facts = [tensor.dtype, tensor.shape, tensor.device, tensor.layout]
        facts += f"gradient={tensor.requires_grad}", f"inference={tensor.is_inference()}"
        plain = tensor.detach()
        if tensor.layout is torch.strided:
            storage, plain = tensor.untyped_storage(), plain.as_subclass(torch.Tensor)
            facts += f"pinned={tensor.is_pinned()}", f"strides={tensor.stride()}"
            facts += f"offset={tensor.storage_offset()}", f"of={storage.nbytes()}"
            facts += [f"storage={self._number((storage.data_ptr(), 'data'))}"] * bool(
                tensor.numel()
            )
        values = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain.cpu().to_dense())
        return [
            *facts,
            _digest(values.flatten().view(torch.uint8).numpy() if values.numel() else ()),
        ]

    def add(self, place, thing):
        line = [place, type(thing).__name__]
        if isinstance(thing, int | float | str | bytes | range | set | None | np.generic):
            self.append(f"{line} {thing!r}")
            return
        is_new = id(thing) not in self._numbers
        line.append(self._number(id(thing)))
        self._kept.append(thing)
        if isinstance(thing, torch.Tensor):
            line += self._tensor(thing)
        elif isinstance(thing, np.ndarray):
            line += thing.dtype, thing.shape, thing.strides, thing.flags.writeable, _digest(thing)
        self.append(str(line))
        parts = [(f".{name}", part) for name, part in getattr(thing, "__dict__", {}).items()]
        parts += [(f".{name}", getattr(thing, name)) for name in getattr(thing, "__slots__", ())]
        if isinstance(thing, Mapping | Sequence):
            items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
            parts += [(f"[{key}]", part) for key, part in items]
        for name, part in parts * is_new:
            self.add(place + name, part)


def _contents(thing):
    if dataclasses.is_dataclass(thing):
        return thing.first, thing.second
    if isinstance(thing, Mapping):
        return *thing.values(), getattr(thing, "attribute", None)
    return thing if isinstance(thing, Sequence) and not isinstance(thing, str | bytes) else ()


def _changes(thing):
    is_leaf = hasattr(thing, "to") or hasattr(thing, "pin_memory")
    return is_leaf or any(map(_changes, _contents(thing)))


def moved(thing, pin, again=None):
    """What the manual says of device, in PyTorch's own calls. again has results, by id."""
    if id(thing) in (again := again or {}):
        return again[id(thing)]
    if hasattr(thing, "to"):
        return thing.to(torch.device("cuda", 0))
    if not _contents(thing):
        return pin(thing) if hasattr(thing, "pin_memory") else thing
    if not _changes(thing):
        return thing
    kind = type(thing)
    if kind in (generated.Fields, generated.Record):
        return kind(moved(thing.first, pin, again), moved(thing.second, pin, again))
    if not isinstance(thing, Mapping):
        return getattr(kind, "_make", kind)([moved(part, pin, again) for part in thing])
    items = {key: moved(part, pin, again) for key, part in thing.items()}
    made = kind(list, items) if kind is collections.defaultdict else kind(items)
    if kind is generated.Named:
        made.attribute = moved(thing.attribute, pin, {id(thing["item"]): made["item"], **again})
    return made


def _on_a_thread(call, *arguments):
    """Not an executor's: a worker that is forked from one fails at its exit."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(call(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return outcome.result()


def _in(mode):
    def call(function, *arguments):
        with mode():
            return function(*arguments)

    return call


CALLS = [_in(contextlib.nullcontext), _in(torch.inference_mode), _in(torch.no_grad), _on_a_thread]


def observe(seed, mode, *, is_stock):
    """Two epochs of one seed's loader, and the random numbers that the loop draws in between."""
    numbers = random.Random(seed)
    is_custom, workers = numbers.random() < 0.75, numbers.choice([0, 1, 1, 2])
    rows = Seeds(seed, is_custom=is_custom, kernels=mode != "device" or not SIMULATED)
    is_streamed = numbers.random() < 0.25
    how = {"batch_size": numbers.choice([None, 1, 3]), "collate_fn": rows if is_custom else None}
    how.update(num_workers=workers, shuffle=not is_streamed and numbers.random() < 0.5)
    how.update(drop_last=bool(how["batch_size"]) and numbers.random() < 0.3)
    if workers:
        how.update(prefetch_factor=numbers.randint(1, 3), persistent_workers=numbers.random() < 0.7)
    how.update(pin_memory=mode == "pinned" or (mode == "patched" and seed % 3 > 0))
    calls = numbers.choice([CALLS[:1], CALLS[:1], CALLS[1:2], CALLS])
    if mode != "device" and not how["pin_memory"] and workers > 1:
        # The stock loader rebuilds a batch whenever it arrives.
        calls = calls[:1]

    def pin(thing):
        return _on_a_thread(thing.pin_memory) if workers else thing.pin_memory()

    def step(batches):
        if not (is_stock and mode == "device"):
            return next(batches)
        return moved(_on_a_thread(next, batches) if workers else next(batches), pin)

    kind = data.DataLoader if is_stock or mode == "patched" else pinpool.torch.DataLoader
    how.update({"device": "cuda"} if mode == "device" and not is_stock else {})
    is_patched = mode == "patched" and not is_stock
    torch.manual_seed(seed)
    seen, kept, iterators = [], [], []
    with pinpool.torch.patch_dataloader() if is_patched else contextlib.nullcontext():
        loader = kind(Streamed(rows) if is_streamed else rows, **how)
        for most in (numbers.choice([2, 99]), 99):
            batches = numbers.choice(calls)(iter, loader)
            for _ in range(most):
                try:
                    kept.append(numbers.choice(calls)(step, batches))
                    seen += [*Description(kept[-1]), f"drew {torch.rand(())}"]
                except StopIteration:
                    break
                except (KeyError, RuntimeError) as error:
                    seen.append(f"{type(error)}: {str(error).strip().splitlines()[-1][-60:]}")
            iterators.append(batches)
    for batches in iterators * (
        workers > 0
    ):  # after an error, PyTorch leaves this to the collector
        batches._shutdown_workers()
    rows.table += 1  # which shows in exactly the tensors that lie in it
    return seen + [line for batch in kept for line in Description(batch)]


def difference(seed, mode):
    """The first, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("error", pinpool.torch.FallbackWarning)
        stock, ours = observe(seed, mode, is_stock=True), observe(seed, mode, is_stock=False)
    for theirs, mine in zip([*stock, "the end"], [*ours, "the end"], strict=False):
        if theirs != mine:
            return f"{mode}, seed {seed}:\n  stock:   {theirs}\n  pinpool: {mine}"
    return None


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    first, count = map(int, sys.argv[2:])
    found = 0
    for seed in range(first, first + count):
        if text := difference(seed, sys.argv[1]):
            found += 1
            print(text, flush=True)
    print(f"{found} of {count} loaders differ from the stock one")
    sys.exit(bool(found))
