"""Data sets and collate functions, in a module that spawned workers can import."""

import collections
import dataclasses
import os
import random
import signal
import textwrap
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils import data

from pinpool.torch._loader.state import state_of
from runtime import run_python

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    image: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


def image(index):
    return torch.rand(3, 48, 48) + index


def nested(index):
    return {
        "image": image(index),
        "pair": Pair(np.random.rand(70, 70), (index, random.random())),
        "more": [image(index).permute(1, 2, 0), {"half": image(index).bfloat16()}],
        "ordered": collections.OrderedDict(flag=torch.tensor(index % 2 == 0), none=torch.empty(0)),
        "text": f"sample {index}",
        "raw": b"bytes",
    }


def sequence(index):
    return torch.rand(1000 + 997 * (index % 7), 3)


def numbered(index):
    return torch.full((1 << 16,), float(index))


def failing(index):
    if index == 9:
        raise KeyError("sample 9 is broken")
    return numbered(index)


def dying(index):
    if index == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return numbered(index)


def stuck(index):
    time.sleep(1000 * (index > 1))
    return index


class Made(data.Dataset):
    def __init__(self, make, length=22):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Streamed(data.IterableDataset):
    """Each worker has a share of another length."""

    def __iter__(self):
        worker = data.get_worker_info()
        return map(nested, range(5 + 9 * (worker.id if worker else 1)))


def pad(sequences):
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    return padded, [len(each) for each in sequences], sequences


def oddities(images):
    batch = data.default_collate(images)
    return {
        "twice": [batch, batch],
        "views": (batch[:, 1:], batch.transpose(1, 3), batch[0, 0, 0], batch[..., ::9]),
        "last": batch.contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(batch, batch).conj(),
        "record": Record(batch * 2, "name"),
        "tagged": data.default_collate(images).as_subclass(Tagged),
        "nothing": None,
        "queue": collections.deque([batch + 1, torch.rand(9000, 3).T, batch[1:1]]),
    }


class MixWithLast:
    """Keeps each batch that it returns, and reads it again for the next."""

    def __init__(self):
        self.kept = []

    def __call__(self, samples):
        self.kept = [*self.kept[-3:], data.default_collate(samples)]
        return self.kept[-1], sum(batch.sum() for batch in self.kept)


def first_bytes_of_stack(samples):
    return data.default_collate(samples)[:, :9].clone()


def assert_same(ours, stock, device="cpu"):
    """Bit for bit."""
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.device.type) == (stock.dtype, stock.shape, device)
        assert ours.is_pinned() == (stock.is_pinned() and device == "cpu") or not stock.is_pinned()
        assert ours.is_contiguous() or not stock.is_contiguous()
        assert bits(ours).equal(bits(stock))
    elif dataclasses.is_dataclass(stock):
        assert_same(vars(ours), vars(stock), device)
    elif isinstance(stock, Mapping):
        assert_same(list(ours.items()), list(stock.items()), device)
    elif isinstance(stock, list | tuple | collections.deque):
        for one, other in zip(ours, stock, strict=True):
            assert_same(one, other, device)
    elif isinstance(stock, np.ndarray):
        assert (ours.dtype, ours.shape, ours.flags.fnc) == (
            stock.dtype,
            stock.shape,
            stock.flags.fnc,
        )
        assert ours.flags.writeable and ours.tobytes() == stock.tobytes()
    else:
        assert ours == stock


def bits(tensor):
    return tensor.cpu().resolve_conj().flatten().clone().view(torch.uint8)


def channel_of(loader):
    return state_of(loader).channel


class Filled(data.Dataset):
    """Sample i has sizes[i] bytes, each i % 251."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return torch.full((self.sizes[index],), index % 251, dtype=torch.uint8)


def is_filled(batch, index):
    values = batch.cpu().numpy()
    return values.min() == values.max() == index % 251


def run_with(conf, program, **variables):
    prelude = "import pinpool.torch, torch, warnings\nfrom samples import Filled, is_filled\n"
    prelude += "from runtime import MIB\nwarnings.simplefilter('always')\n"
    code = prelude + textwrap.dedent(program)
    return run_python(code, env={**os.environ, "PINPOOL_CONF": conf, **variables})


def fast_batches_of(loader):
    return state_of(loader).stats().fast_batches


def seed_everything(seed=1):
    for generator in (random.seed, np.random.seed, torch.manual_seed):
        generator(seed)


def epochs_of(loader):
    """With the random numbers that the training loop draws in between."""
    seed_everything()
    return [(batch, random.random(), torch.rand(()).item()) for _ in "12" for batch in loader]
