"""PyTorch's own calls, after install()."""

import gc
import threading

import pytest
import torch

import pinpool
from runtime import CAPTURE_KERNEL, MIB, eventually, run_python, stopped

ACTIVE, PINNED = "active_bytes", "allocated_bytes"
if torch.__version__ < "2.10":
    ACTIVE, PINNED = "allocated_bytes", "reserved_bytes"


def stats():
    return pinpool.default_pool().stats()


def filled(value):
    return torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(value)


def churn():
    assert all(tensor.is_pinned() for tensor in [filled(6) for _ in range(8)])


@pytest.mark.installed
class TestInstalled:
    @pytest.fixture(autouse=True)
    def side(self):
        gc.collect()
        churn()  # so that nothing has to be pinned or loaded behind a stopped stream
        self.device = torch.zeros(MIB, dtype=torch.uint8).cuda()
        self.stream = torch.cuda.Stream()
        torch.cuda.synchronize()

    @pytest.mark.parametrize(
        "pin",
        [
            lambda: torch.ones(1000).pin_memory(),
            lambda: torch.ones(1000).cuda().to("cpu", non_blocking=True),
            lambda: next(iter(torch.utils.data.DataLoader([torch.ones(1000)], pin_memory=True))),
        ],
    )
    def test_pinned_tensors_are_the_pools(self, pin):
        before, tensor = stats().live_bytes, pin()
        assert tensor.is_pinned()
        assert stats().live_bytes == before + 4000
        assert torch.empty(0, pin_memory=True).numel() == 0

    def test_the_stock_loaders_pin_thread_uses_the_pool(self):
        before, data = stats().total_blocks, torch.arange(64.0).view(16, 4)
        loader = torch.utils.data.DataLoader(data, 2, num_workers=2, pin_memory=True)
        copies = [batch.cuda(non_blocking=True) for batch in loader]
        assert torch.cat([copy.cpu() for copy in copies]).equal(data)
        assert stats().total_blocks == before + 8

    @pytest.mark.parametrize("detour", [lambda t: t, lambda t: torch.from_numpy(t.numpy()[1:])])
    def test_a_copy_keeps_its_bytes_when_another_thread_drops_the_tensor(self, detour):
        tensors = [detour(filled(5))]
        target = self.device[: len(tensors[0])]
        with stopped(self.stream.cuda_stream), torch.cuda.stream(self.stream):
            target.copy_(tensors[0], non_blocking=True)
            thread = threading.Thread(target=tensors.clear)
            thread.start()
            thread.join()
            churn()
            assert stats().pending_bytes == MIB
        assert target.cpu().eq(5).all()

    def test_what_came_before_keeps_working(self, from_before_install):
        tensor = from_before_install.pop("tensor")
        assert tensor.is_pinned()
        with stopped(self.stream.cuda_stream), torch.cuda.stream(self.stream):
            self.device.copy_(tensor, non_blocking=True)
            before = torch.cuda.host_memory_stats()[f"{ACTIVE}.current"]
            del tensor
            assert torch.cuda.host_memory_stats()[f"{ACTIVE}.current"] == before
        assert self.device.cpu().eq(5).all()
        if graph := from_before_install.pop("graph", None):  # the simulator has none
            graph.replay()
            graph.reset()

    def test_host_memory_stats_follow_the_pool(self):
        torch._C._host_emptyCache()
        torch.cuda.reset_peak_host_memory_stats()
        before = torch.cuda.host_memory_stats()
        tensor = torch.empty(100 * MIB, dtype=torch.uint8, pin_memory=True)
        after = torch.cuda.host_memory_stats()
        for key in (f"{ACTIVE}.current", f"{PINNED}.current", f"{PINNED}.peak"):
            assert after[key] - before[key] == tensor.nbytes
        assert after["num_host_alloc"] == before["num_host_alloc"] + 1

    @pytest.mark.gpu(CAPTURE_KERNEL)
    @pytest.mark.parametrize("made_inside", [False, True])
    def test_a_graph_replays_from_a_dead_tensor_and_then_lets_go(self, made_inside):
        before, graph = stats().held_bytes, torch.cuda.CUDAGraph()
        tensors = [] if made_inside else [filled(5)]
        with torch.cuda.graph(graph):
            self.device.copy_(tensors.pop() if tensors else filled(5), non_blocking=True)
        for _ in range(2):
            churn()
            self.device.zero_()
            graph.replay()
            assert self.device.eq(5).all()
        assert made_inside or stats().held_bytes >= MIB
        del graph
        eventually(lambda: stats().held_bytes <= before)

    @pytest.mark.gpu(CAPTURE_KERNEL)
    def test_a_tensor_may_die_in_a_capture_of_a_stream_that_it_used(self):
        before, tensor, graph = stats().live_bytes, filled(5), torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            self.device.copy_(tensor, non_blocking=True)
        with torch.cuda.graph(graph, stream=self.stream):
            del tensor
            self.device += 1
        assert stats().live_bytes == before
        graph.replay()
        assert self.device.eq(6).all()

    @pytest.mark.parametrize("priority", [None, 0, -2])
    def test_growth_does_not_wait_for_pytorchs_work_and_shrinks_without_it(self, priority):
        def pinned_after(size):
            torch.empty(size * MIB, dtype=torch.uint8, pin_memory=True)
            return stats().pinned_bytes

        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        before, stream = stats().pinned_bytes, torch.cuda.default_stream()
        pinned_after(96)
        with stopped(stream if priority is None else torch.cuda.Stream(priority=priority)):
            assert pinned_after(160) == before + 256 * MIB
        assert pinned_after(400) == before + 400 * MIB

    @pytest.mark.parametrize("source", ["hostalloc", "vmm"])
    def test_a_forked_child_keeps_its_tensor_even_at_the_budget(self, source):
        run_python(f"""
            import pinpool, runtime, torch
            pinpool.torch.install(max_pinned="32M", source="{source}")
            on_gpu = torch.full((24 << 20,), 7, dtype=torch.uint8).cuda()
            staged = on_gpu.to("cpu", non_blocking=True)
            torch.cuda.synchronize()
            is_intact = runtime.fork_reader(staged.numpy(), 7)
            del staged
            later = [torch.zeros(6 << 20, dtype=torch.uint8, pin_memory=True) for _ in range(4)]
            assert is_intact()
        """)

    def test_memory_that_cannot_be_replaced_is_an_error_that_names_the_child(self):
        run_python("""
            import pinpool, pytest, runtime, torch
            pinpool.torch.install(max_pinned="4M", reserve="4M")
            staged = torch.full((3 << 20,), 7, dtype=torch.uint8).pin_memory()
            is_intact = runtime.fork_reader(staged.numpy(), 7)
            del staged
            with pytest.raises(torch.OutOfMemoryError, match="forked children"):
                torch.zeros(2 << 20, dtype=torch.uint8, pin_memory=True)
            assert is_intact() and torch.zeros(1 << 20, pin_memory=True).is_pinned()
        """)

    def test_persistent_workers_do_not_keep_a_dropped_tensor_pinned(self):
        buffer = torch.empty(128 * MIB, dtype=torch.uint8, pin_memory=True)
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
        assert len(list(loader)) == 2
        before = stats().pinned_bytes
        del buffer
        torch._C._host_emptyCache()
        assert stats().pinned_bytes <= before - 128 * MIB

    @pytest.mark.skipif(torch.__version__ < "2.14", reason="needs PyTorch 2.14")
    def test_the_memory_snapshot_keeps_pytorchs_own_blocks(self):
        run_python("""
            import pinpool, torch
            torch.cuda.memory._record_memory_history(record_pinned_host_memory=True)
            kept = torch.empty(1 << 20, pin_memory=True)
            before = torch.cuda.memory._snapshot()["host_segments"]
            pinpool.torch.install()
            assert torch.cuda.memory._snapshot()["host_segments"] == before != []
        """)

    @pytest.mark.parametrize("source", ["register", "vmm"])
    def test_the_other_sources_are_pinned_to_pytorch(self, source):
        program = f"""
            import pinpool, torch
            pinpool.torch.install(source={source!r})
            tensor = torch.arange(5 << 20).pin_memory()
            assert tensor.is_pinned() and tensor[4 << 20 :].is_pinned()
            assert tensor.cuda(non_blocking=True).cpu().equal(tensor)
            assert pinpool.default_pool().stats().live_bytes == tensor.nbytes
        """
        assert run_python(program) == ""

    def test_a_thread_with_the_gil_does_not_queue_behind_a_waiter_that_needs_it(self):
        program = """
            import pinpool, threading, torch
            from runtime import MIB, eventually
            pinpool.torch.install(max_pinned="16M", reserve="16M")
            pool = pinpool.default_pool()
            kept = [pool.alloc(10 * MIB)]

            def make_small_tensors():
                eventually(lambda: pool.stats().waiters == 1)
                for _ in range(5000):
                    torch.tensor([1, 2, 3], pin_memory=True)
                kept.clear()

            threading.Thread(target=make_small_tensors).start()
            pool.alloc(10 * MIB, timeout=60)  # the main thread's wait takes the GIL for signals
            assert pool.stats().total_waits == 1
        """
        assert run_python(program) == ""
