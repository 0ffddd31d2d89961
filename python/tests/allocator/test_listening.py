"""Listening changes nothing of PyTorch's, and begins by itself."""

import os
import subprocess
import sys

import pytest

from runtime import run_python

pytestmark = pytest.mark.shim


def test_pytorchs_tensors_and_statistics_stay_its_own():
    program = """
        import pinpool.torch, torch
        if {}:
            ours = pinpool.torch.empty(5 << 20)
            ours.to("cuda", non_blocking=True)
        tensors = [torch.empty(size, pin_memory=True) for size in (1, 1000, 3 << 20)]
        tensors.pop().to("cuda", non_blocking=True)
        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        print({{key: n for key, n in torch.cuda.host_memory_stats().items() if "time" not in key}})
        assert pinpool.default_pool().stats().total_blocks <= 1
    """
    assert run_python(program.format(True)) == run_python(program.format(False))


def test_a_program_without_pytorch_does_not_get_it_and_a_later_import_is_heard():
    run_python("""
        import sys, pinpool, runtime
        array = pinpool.default_pool().empty(runtime.MIB, "uint8")
        pinpool.default_pool().register(bytearray(9)).close()
        assert "torch" not in sys.modules
        import torch
        assert not torch.cuda.is_initialized()
        stream, target = torch.cuda.Stream(), torch.empty(array.size, dtype=torch.uint8).cuda()
        with runtime.stopped(stream), torch.cuda.stream(stream):
            target.copy_(torch.from_numpy(array), non_blocking=True)
            del array
            assert pinpool.default_pool().stats().pending_bytes == runtime.MIB
    """)


def test_what_pins_nothing_needs_no_shim():
    run_python("""
        import pinpool.torch, torch
        pinpool.Pool(source="pageable").alloc(9)
        list(pinpool.torch.DataLoader(torch.ones(4, 1 << 20), num_workers=1))
        assert not torch.cuda.is_initialized()
        list(pinpool.torch.DataLoader(torch.ones(4, 1 << 20), num_workers=1, device="cuda"))
        assert "pinpool-shim" not in open("/proc/self/maps").read()
    """)


def test_the_command_says_what_it_costs_to_have_no_shim(tmp_path):
    program = "import pinpool.torch, runpy; pinpool.torch._allocator.build._PREBUILT /= 'absent';"
    program += "runpy.run_module('pinpool')"
    variables = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-c++"}
    said = subprocess.check_output([sys.executable, "-c", program], text=True, env=variables)
    assert "Install g++" in said and "pinned batches cost a copy" in said


def test_pytorch_may_be_imported_while_another_thread_allocates():
    run_python("""
        import threading, time, pinpool
        from concurrent.futures import ThreadPoolExecutor

        def allocate():
            while not done.wait(0.01):
                pinpool.default_pool().alloc(9)

        done = threading.Event()
        allocating = ThreadPoolExecutor().submit(allocate)
        time.sleep(0.1)
        try:
            import torch
        finally:
            done.set()
        allocating.result()
    """)


def test_the_shim_does_not_take_a_closed_standard_files_place():
    run_python("""
        import os, pinpool.torch
        os.close(1), os.close(2), os.close(0)
        pinpool.torch.empty(1)
        files = [f"/proc/self/fd/{number}" for number in range(3)]
        os._exit(any("shim" in os.path.realpath(file) for file in files))
    """)
