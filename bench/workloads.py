"""Ordinary programs that know nothing of pinpool. real_work.py runs this with and without it.

For each name on standard input, it prints that work's seconds, a sum of its result, and the
process's peak resident memory. With the argument "tuned", it does what an expert would.
"""

import ctypes
import gc
import io
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

FOLDER = tempfile.TemporaryDirectory()
IS_TUNED = sys.argv[1:] == ["tuned"]
PHOTO_BATCHES = 128
Outcome = tuple[float, float]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    begun = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - begun, result


def sum_of(tensors: Iterable[torch.Tensor]) -> float:
    """Of values from all over each, so that a wrong part shows."""
    return sum(each.detach().flatten()[::997].double().abs().sum().item() for each in tensors)


def language_model() -> Any:
    """TinyLlama's shapes: 2.2 GB, on the GPU."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    shapes: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 5632}
    config = LlamaConfig(**shapes, num_hidden_layers=22, num_key_value_heads=4, use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]


on_gpu = cache(language_model)


def tokens(length: int) -> torch.Tensor:
    return torch.arange(length, device="cuda")[None]


@cache
def on_host() -> tuple[Any, list[torch.Tensor]]:
    """Its weights are written by the CPU, so they have the pages that a loaded model's have."""
    model = language_model()
    weights = [torch.zeros_like(each, device="cpu").copy_(each.data) for each in model.parameters()]
    return model, weights


def back_on_host() -> Any:
    model, weights = on_host()
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = weight
    return model.cpu()


def through_pinned_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory().to("cuda", non_blocking=True)


def to_cuda() -> Outcome:
    model = back_on_host()
    seconds, _ = timed(
        lambda: model._apply(through_pinned_memory) if IS_TUNED else model.to("cuda")
    )
    return seconds, sum_of(model.parameters())


def to_cpu() -> Outcome:
    """Into fresh memory, as at a first call. Otherwise malloc may have kept the last round's."""
    model = on_gpu()
    ctypes.CDLL(None).malloc_trim(0)
    seconds, kept = timed(lambda: [each.detach().cpu() for each in model.parameters()])
    return seconds, sum_of(kept)


def outputs() -> Outcome:
    with torch.no_grad():
        logits = on_gpu()(tokens(1408).repeat(2, 1)).logits.float()
    seconds, array = timed(lambda: logits.cpu().numpy())
    return seconds, sum_of([torch.from_numpy(array)])


def save() -> Outcome:
    from safetensors.torch import load_file

    model = on_gpu()
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed(lambda: model.save_pretrained(folder))
        return seconds, sum_of(load_file(Path(folder, "model.safetensors")).values())


@cache
def saved_model() -> str:
    on_gpu().save_pretrained(FOLDER.name)
    return FOLDER.name


def load() -> Outcome:
    from transformers import AutoModelForCausalLM

    folder = saved_model()
    seconds, model = timed(lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cuda"))
    return seconds, sum_of(model.parameters())


@cache
def offloaded() -> Any:
    from accelerate import cpu_offload

    return cpu_offload(back_on_host(), execution_device=torch.device("cuda"))


def offload() -> Outcome:
    model = offloaded()
    with torch.no_grad():
        seconds, output = timed(lambda: model(tokens(128)))
    return seconds, sum_of([output.logits])


@cache
def sharded() -> Any:
    from torch.distributed import init_process_group
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    init_process_group("nccl", init_method=f"file://{FOLDER.name}/store", rank=0, world_size=1)
    model = language_model()
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    model(tokens(128), labels=tokens(128)).loss.backward()
    return model


def accumulate() -> Outcome:
    model = sharded()
    seconds, _ = timed(lambda: model(tokens(128), labels=tokens(128)).loss.backward())
    return seconds, sum_of([model.lm_head.weight.grad.to_local()])


def epoch(loader: Any) -> Outcome:
    seconds, sums = timed(
        lambda: [batch.to("cuda", non_blocking=IS_TUNED).sum() for batch in loader]
    )
    return seconds, sum_of(sums)


@cache
def unpinned_loader() -> Any:
    rows: Any = list(torch.arange(1 << 26, dtype=torch.int32).view(1024, -1)) * 6
    return data.DataLoader(rows, 64, num_workers=6, pin_memory=IS_TUNED, persistent_workers=True)


class Photos(data.Dataset[torch.Tensor]):
    def __init__(self) -> None:
        from PIL import Image

        noise = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((448, 448)).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self) -> int:
        return PHOTO_BATCHES * 32

    def __getitem__(self, index: int) -> torch.Tensor:
        from PIL import Image

        return torch.from_numpy(np.array(Image.open(io.BytesIO(self.jpeg)).resize((224, 224))))


@cache
def photos() -> Any:
    workers = len(os.sched_getaffinity(0))
    return data.DataLoader(Photos(), 32, num_workers=workers, persistent_workers=True)


def tiny() -> Outcome:
    row = torch.arange(64.0)
    return timed(lambda: sum(row.to("cuda").cpu()[7].item() for _ in range(5000)))


@cache
def resnet() -> tuple[Any, torch.Tensor]:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    return resnet50().cuda().eval(), torch.rand(64, 3, 224, 224)


def classify() -> Outcome:
    model, images = resnet()
    with torch.no_grad():
        seconds, scores = timed(lambda: [model(images.to("cuda")).cpu() for _ in range(10)])
    return seconds, sum_of(scores)


def torch_save() -> Outcome:
    state, path = resnet()[0].state_dict(), Path(FOLDER.name, "resnet.pt")
    seconds, _ = timed(lambda: torch.save(state, path))
    return seconds, sum_of(torch.load(path).values())


def torch_load() -> Outcome:
    torch.save(resnet()[0].state_dict(), path := Path(FOLDER.name, "resnet.pt"))
    seconds, states = timed(lambda: [torch.load(path) for _ in range(3)])
    return seconds, sum_of(states[0].values())


@cache
def array() -> Any:
    return np.arange(1 << 26, dtype=np.int32)


def there_and_back(trip: Callable[[], Any]) -> Outcome:
    seconds, back = timed(trip)
    return seconds, float(back[::997].sum())


def jax_copies() -> Outcome:
    """Four trips, because one varies by more than the 3% that is allowed."""
    import jax

    part = array()[: 1 << 24]
    trips = [there_and_back(lambda: np.asarray(jax.device_put(part) + 1)) for _ in range(4)]
    return sum(seconds for seconds, _ in trips), trips[-1][1]


def cupy_get() -> Outcome:
    import cupy

    return there_and_back(cupy.arange(1 << 26, dtype=cupy.int32).get)


def numba_copies() -> Outcome:
    from numba import cuda  # type: ignore[import-not-found]

    return there_and_back(lambda: cuda.to_device(array()).copy_to_host())


WORK: dict[str, Callable[[], Outcome]] = {
    "start": lambda: timed(lambda: torch.ones(1, device="cuda").item()),
    "tiny tensors": tiny,
    "JPEG decoding": lambda: epoch(photos()),
    "ResNet-50": classify,
    "torch.save": torch_save,
    "torch.load": torch_load,
    "JAX": jax_copies,
    "unpinned loader": lambda: epoch(unpinned_loader()),
    "CuPy": cupy_get,
    "numba": numba_copies,
    "to-cuda": to_cuda,
    "to-cpu": to_cpu,
    "outputs": outputs,
    "save": save,
    "load": load,
    "offload": offload,
    "accumulate": accumulate,
}

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for line in sys.stdin:
        try:
            answer: Any = [
                *WORK[line.strip()](),
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            ]
        except Exception as error:  # a library is missing, or has changed
            answer = repr(error)
        gc.collect(0)
        print(json.dumps(answer), file=answers, flush=True)
