"""The loader runs wherever the stock one does."""

import os
import subprocess

import pytest

from runtime import run_python
from samples import run_with

EVERY_MODE = """
    rows = [(Filled([MIB] * 9)[index], index) for index in range(9)]
    for how in [{"pin_memory": True}, {"device": "cuda"}]:
        for batch, label in pinpool.torch.DataLoader(rows, num_workers=2, **how):
            assert is_filled(batch, label.item())
            assert all(x.is_cuda if "device" in how else x.is_pinned() for x in (batch, label))
"""


@pytest.mark.simulator("it makes the driver refuse")
@pytest.mark.shim
def test_where_registering_is_forbidden_each_loader_warns_once():
    output = run_with("", EVERY_MODE, PINPOOL_SIM_LACKS="register")
    assert output.count("FallbackWarning") == output.count("cudaHostRegister") == 2


def test_under_a_limit_on_file_sizes_the_loader_works_as_the_stock_one():
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))"
    output = run_with("", limit + EVERY_MODE)
    assert output.count("FallbackWarning") == output.count("ulimit -f") == 2


def test_a_hundred_thousand_kept_tensors_need_no_descriptors():
    run_with("", """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        collate = lambda rows: [torch.tensor(row) for row in rows] + [torch.zeros(1 << 16)]
        loader = pinpool.torch.DataLoader(range(100_000), 100, num_workers=2, collate_fn=collate)
        kept = list(loader)
        assert [row.item() for batch in kept for row in batch[:-1]] == list(range(100_000))
        assert sum(1 for _ in zip(range(5), loader)) == 5  # its workers inherit all those
    """)  # fmt: skip


def test_no_kind_of_batch_needs_dev_shm():
    mount = "mount -t tmpfs -o size=200k tmpfs /dev/shm"
    if subprocess.run(["unshare", "-m", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    run_python("""
        import kinds, pinpool.torch
        present = [each for name, each in kinds.COLLATES.items() if not kinds.missing_library(name)]
        for collate in [*present, kinds.odd_tensors]:
            loader = pinpool.torch.DataLoader(range(4), 2, num_workers=1, collate_fn=collate)
            assert len(list(loader)) == 2
    """, wrapper=["unshare", "-m", "sh", "-c", mount + ' && exec "$@"', "sh"])  # fmt: skip


@pytest.mark.simulator("it makes the driver fail")
@pytest.mark.shim
def test_any_error_from_registering_only_costs_a_copy():
    output = run_with("", """
        import ctypes, runtime
        Fail = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_char_p, ctypes.c_uint, ctypes.c_int)
        for error in 1, 2, 304, 712, 999:
            for how in {"pin_memory": True}, {"device": "cuda"}:
                Fail.in_dll(runtime.cudart, "pinpool_sim")(b"cudaHostRegister", 1, error)
                rows = Filled([MIB] * 4)
                loader = pinpool.torch.DataLoader(rows, num_workers=1, channel_size=1 << 26, **how)
                for index, batch in enumerate(loader):
                    assert is_filled(batch, index) and (batch.is_cuda or batch.is_pinned())
    """)  # fmt: skip
    assert output.count("FallbackWarning") == 10


def test_where_a_file_can_have_no_holes_memory_still_goes_back():
    """A filter refuses fallocate, as gVisor does."""
    if not (call := {"x86_64": 285, "aarch64": 47}.get(os.uname().machine)):
        pytest.skip("needs the number of fallocate on this processor")
    run_with("", f"""
        import ctypes, struct, runtime
        rules = [(0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, 0x5005F), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        assert runtime.libc.prctl(38, 1, 0, 0, 0) == runtime.libc.prctl(22, 2, program, 0, 0) == 0

        def resident():
            files = runtime.open_files()
            return sum(file.st_blocks * 512 for name, file in files if "pinpool-channel" in name)

        for how in {{}}, {{"device": "cuda"}}:
            sizes = [MIB] * 5 + [90 * MIB] + [3 * MIB] * 20
            loader = pinpool.torch.DataLoader(Filled(sizes), num_workers=2, **how)
            for _ in range(2):
                assert all([is_filled(batch, index) for index, batch in enumerate(loader)])
                assert resident() <= 80 * MIB and not loader.stats().slow_batches
            pinpool.default_pool().trim()
            del loader
            assert resident() == 0
    """)  # fmt: skip


@pytest.mark.simulator("a real driver needs far more address space than it uses")
def test_under_a_limit_on_address_space_a_worker_maps_only_its_own_batch():
    run_with("", """
        import resource
        def mapped(_):
            spans = [line.split()[0].split("-") for line in open("/proc/self/maps")]
            return torch.ones(8 * MIB), sum(int(end, 16) - int(start, 16) for start, end in spans)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 42, 1 << 42))
        kept = list(pinpool.torch.DataLoader(range(12), num_workers=1, collate_fn=mapped))
        assert kept[-1][1] - kept[1][1] < 100 * MIB and all(batch.all() for batch, _ in kept)
    """)  # fmt: skip
