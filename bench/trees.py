"""Whole models and batches of many tensors, beside PyTorch and the peers that are installed."""

import gc
import importlib
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from judging import OURS, STOCK, figure, judge, medians, run_named

import pinpool.torch

KIB, MIB = 1 << 10, 1 << 20
PINNED, FLAT = "from pinned memory", "one flat upload"  # ceilings, and no rivals
LAYER = [8 * MIB, MIB, MIB, 8 * MIB, 22 * MIB, 22 * MIB, 22 * MIB, 4 * KIB, 4 * KIB]
MODEL, EVEN = "The model", "300 tensors of 6.8 MiB"
SIZES = {
    MODEL: [125 * MIB, *LAYER * 22, 4 * KIB, 125 * MIB],
    EVEN: [2048 * MIB // 300 // 512 * 512] * 300,
}
PEER_THREADS = 16

Tree = dict[str, torch.Tensor]
Ways = dict[str, Callable[[], Any]]


def tree_of(sizes: list[int]) -> Tree:
    """Each tensor has its own memory, and its own bytes."""
    noise = torch.randint(256, (max(sizes) + len(sizes),), dtype=torch.uint8)
    return {f"t{i:03}": noise[i : i + n].clone().view(torch.bfloat16) for i, n in enumerate(sizes)}


@cache
def tree_named(model: str) -> Tree:
    return tree_of(SIZES[model])


def size_of(tree: Tree) -> int:
    return sum(tensor.nbytes for tensor in tree.values())


def each(tree: Tree, move: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], Tree]:
    return lambda: {name: move(tensor) for name, tensor in tree.items()}


def on_many_threads(way: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        torch.set_num_threads(PEER_THREADS)
        result = way()
        torch.set_num_threads(1)
        return result

    return run


def peer(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"{module} is skipped: {error}")
        return None


def seconds_for(way: Callable[[], Any], rounds: int) -> list[float]:
    """To completion. Dropping the result is not timed."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = way()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        del result
    return [sorted(times)[rounds // 2]]


def race(work: str, tree: Tree, ways: Ways, rounds: int = 1) -> dict[str, float]:
    result = ways[OURS]()
    torch.cuda.synchronize()
    for name, tensor in tree.items():
        if not result[name].cpu().view(torch.int16).equal(tensor.view(torch.int16)):
            raise SystemExit(f"{name} has wrong bytes")
    del result
    times = medians({name: partial(seconds_for, way, rounds) for name, way in ways.items()})
    figure(work, "ms", {n: row[0] * 1e3 for n, row in times.items() if n not in (PINNED, FLAT)})
    return {name: seconds for name, (seconds,) in times.items()}


def judge_speed(times: Mapping[str, float], other: str, must: float, goal: float) -> None:
    ratio = times[other] / times[OURS]
    for target, is_goal in [(must, False), (goal, True)]:
        if target:
            judge(f"{target} times the speed: {other}", ratio, ratio >= target, is_goal=is_goal)


def release() -> None:
    gc.collect()
    torch._C._host_emptyCache()
    pinpool.default_pool().trim()
    pinpool.default_pool().reset_peak()


def judge_pinned() -> None:
    pinned = pinpool.default_pool().stats().peak_pinned_bytes / MIB
    judge("at most 64 MiB pinned", pinned, pinned <= 64)


def pinned_upload(size: int) -> Callable[[], Any]:
    """Of 64 MiB, again and again."""
    source = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)
    parts = torch.empty(size, dtype=torch.uint8, device="cuda").split(len(source))
    return lambda: [part.copy_(source[: len(part)], non_blocking=True) for part in parts]


def upload_ways(tree: Tree) -> Ways:
    pin_first = each(tree, lambda tensor: tensor.pin_memory().to("cuda", non_blocking=True))
    ways: Ways = {
        OURS: partial(pinpool.torch.to_device, tree),
        STOCK: each(tree, lambda tensor: tensor.to("cuda")),
        "with non_blocking": each(tree, lambda tensor: tensor.to("cuda", non_blocking=True)),
        "pinning first": pin_first,
        f"pinning first on {PEER_THREADS} threads": on_many_threads(pin_first),
    }
    if spdl := peer("spdl.io"):
        ways["SPDL"] = partial(spdl.transfer_tensor_h2d, tree)
        ways[f"SPDL on {PEER_THREADS} threads"] = on_many_threads(ways["SPDL"])
    return ways


def tree_small() -> None:
    tree = tree_of([8 * KIB] * 200)
    judge_speed(race("200 tensors of 8 KiB to the GPU", tree, upload_ways(tree), 21), STOCK, 2, 4)
    tree = tree_of([2000 + 2 * (i * 997 % 5000) for i in range(150)])
    judge_speed(
        race("150 tensors of 2 to 12 KB to the GPU", tree, upload_ways(tree), 21), STOCK, 2, 4
    )
    judge_pinned()


def tree_model(model: str = MODEL) -> None:
    tree = tree_named(model)
    flat = torch.cat(list(tree.values()))
    ways = upload_ways(tree)
    ways[FLAT] = partial(pinpool.default_pool().upload, torch.empty_like(flat, device="cuda"), flat)
    ways[PINNED] = pinned_upload(flat.nbytes)
    times = race(f"{model} to the GPU", tree, ways)
    judge_speed(times, STOCK, 4, 0)
    judge_speed(times, FLAT, 0.85, 0)
    judge_speed(times, PINNED, 0, 0.9)
    judge_pinned()


def tree_to_host(model: str = MODEL) -> None:
    tree = tree_named(model)
    on_gpu = pinpool.torch.to_device(tree)
    ways: Ways = {
        OURS: partial(pinpool.torch.to_host, on_gpu),
        STOCK: each(on_gpu, torch.Tensor.cpu),
    }
    judge_speed(race(f"{model} to fresh ordinary memory", tree, ways), STOCK, 3, 6)
    judge_pinned()


def snapshot(model: str = MODEL) -> None:
    stagers = peer("torch.distributed.checkpoint._state_dict_stager")
    tree = tree_named(model)
    on_gpu = each(tree, torch.Tensor.cuda)()
    release()
    ways: Ways = {
        OURS: partial(pinpool.torch.to_host, on_gpu, pin_memory=True, non_blocking=True),
        STOCK: each(on_gpu, lambda tensor: tensor.to("cpu", non_blocking=True)),
    }
    if stagers:
        stager = stagers.StateDictStager(pin_memory=True)
        ways["PyTorch's checkpoint stager"] = partial(stager.stage, on_gpu, non_blocking=True)
    times = race(f"{model} as a warm snapshot", tree, ways, 3)
    stocks = torch.cuda.host_memory_stats()["allocated_bytes.current"] / size_of(tree)
    ours = pinpool.default_pool().stats().peak_pinned_bytes / size_of(tree)
    figure(f"{model}: pinned for the snapshot", "times live", {STOCK: stocks, OURS: ours})
    ratio = times[OURS] / min(seconds for name, seconds in times.items() if name != OURS)
    judge("at most 1.05 times the best peer's time", ratio, ratio <= 1.05)
    judge("at most 1.05 times its size pinned", ours, ours <= 1.05)
    judge("1.00 times", ours, ours < 1.005, is_goal=True)


def snapshot_sharded() -> None:
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    def blocked_by(state: Any) -> list[float]:
        """The call blocks the CPU, and its copies the stream."""
        torch.cuda.synchronize()
        started = time.perf_counter()
        kept = pinpool.torch.to_host(state, pin_memory=True, non_blocking=True)
        returned = time.perf_counter()
        pinpool.torch.wait(kept)
        return [returned - started, time.perf_counter() - started]

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    mesh = init_device_mesh("cuda", (1,))
    local = each(tree_named(MODEL), torch.Tensor.cuda)()
    sharded = each(local, lambda tensor: DTensor.from_local(tensor, mesh, [Shard(0)]))()
    times = medians({STOCK: partial(blocked_by, local), OURS: partial(blocked_by, sharded)})
    for index, what in enumerate(("the call", "the data")):
        milliseconds = {name: row[index] * 1e3 for name, row in times.items()}
        figure(f"{MODEL} as DTensors: {what}", "ms", milliseconds)
    ratio = times[OURS][1] / times[STOCK][1]
    judge("the next step waits at most 1.2 times as long", ratio, ratio <= 1.2)
    ratio = times[OURS][0] / times[STOCK][0]
    judge("so does the call itself", ratio, ratio <= 1.2, is_goal=True)
    dist.destroy_process_group()


def load_with_prefetch(module: Any, path: str) -> Tree:
    with module.safe_open(path, "pt", device="cuda:0") as file:
        return dict(file.prefetch())


def load_with_fastsafetensors(module: Any, path: str) -> Tree:
    with module.fastsafe_open(path, device="cuda:0", nogds=True) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def load_with_instanttensor(module: Any, path: str) -> Tree:
    with module.safe_open(path, "pt", "cuda:0", backend=module.Backend.MMAP) as file:
        return dict(file.tensors())


def safetensors(model: str = MODEL) -> None:
    if not (library := peer("safetensors.torch")):
        return
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"  # or it would not read from the page cache
    loaders = {
        "fastsafetensors": load_with_fastsafetensors,
        "instanttensor": load_with_instanttensor,
    }
    if hasattr(peer("safetensors").safe_open, "prefetch"):
        loaders["safetensors"] = load_with_prefetch
    else:
        print("safetensors' prefetch() is skipped: it needs version 0.9")
    peers = {name: module for name in loaders if (module := peer(name))}
    tree = tree_named(model)
    with tempfile.TemporaryDirectory() as folder:
        library.save_file(tree, path := f"{folder}/model.safetensors")
        ways: Ways = {
            OURS: partial(pinpool.torch.load_safetensors, path),
            STOCK: partial(library.load_file, path, device="cuda"),
            **{name: partial(loaders[name], module, path) for name, module in peers.items()},
            PINNED: pinned_upload(size_of(tree)),
        }
        times = race(f"{model} from a cached safetensors file", tree, ways)
    judge_speed(times, STOCK, 5, 0)
    for name in peers:
        judge_speed(times, name, 1, 0)
    judge_speed(times, PINNED, 0, 0.9)
    judge_pinned()


def even() -> None:
    release()
    for part in (tree_model, tree_to_host, safetensors, snapshot):
        part(EVEN)


if __name__ == "__main__":
    torch.set_num_threads(1)  # as under torchrun
    run_named(
        {  # the snapshots come last, since the others' pinned bytes are judged together
            "small": tree_small,
            "to-device": tree_model,
            "to-host": tree_to_host,
            "safetensors": safetensors,
            "snapshot": snapshot,
            "sharded": snapshot_sharded,
        },
        {"even": even},
    )
