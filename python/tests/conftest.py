"""The shim cannot be taken out again, so each way of using it has a pass of its own.

By default it only listens. --installed calls install() first, and --no-shim makes it unobtainable.
"""

import gc
import multiprocessing
from pathlib import Path

import pytest

import pinpool
import runtime

# What the first pass runs again in the others.
REPEATED = {
    "--installed": ("loader/", "memory/", "transfer/"),
    "--no-shim": ("loader/receive/", "memory/", "transfer/test_trees.py", "transfer/test_snap"),
}
# Those that take a second pass long, and are not about who protects a copy.
SLOW_TO_REPEAT = ("loader/ipc/", "loader/worker/", "loader/test_", "transfer/test_safetensors.py")
PRELUDES = {
    "--installed": "import pinpool.torch; pinpool.torch.install()\n",
    "--no-shim": "import pinpool.torch; pinpool.torch._allocator.build.OLDEST = (9, 9)\n",
}


def pytest_addoption(parser):
    parser.addoption("--installed", action="store_true", help="call pinpool.torch.install() first")
    parser.addoption("--no-shim", action="store_true", help="as with a PyTorch that has no shim")


def pass_of(config):
    return next(filter(config.getoption, REPEATED), None)


def lies_in(item, places):
    return item.path.relative_to(Path(__file__).parent).as_posix().startswith(places)


def pytest_configure(config):
    multiprocessing.set_start_method("fork", force=True)  # many tests give workers closures
    config.addinivalue_line("markers", "gpu(reason): needs a real GPU")
    config.addinivalue_line("markers", "simulator(reason): needs the simulator")
    config.addinivalue_line("markers", "long: left to scripts/test-all")
    config.addinivalue_line("markers", "installed: runs only with --installed")
    config.addinivalue_line("markers", "listening: runs only in the first pass")
    config.addinivalue_line("markers", "slow: long, but only in the passes that repeat it")
    config.addinivalue_line("markers", "shim: needs a shim")
    config.addinivalue_line("markers", "no_shim: needs a PyTorch that has none")
    if pass_of(config) == "--no-shim":
        exec(PRELUDES["--no-shim"])


def pytest_report_header():
    return "on the SIMULATED runtime" if runtime.SIMULATED else "on the real runtime"


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("installed"):
            return pass_of(config) == "--installed"
        if item.get_closest_marker("no_shim"):
            return pass_of(config) == "--no-shim"
        if item.get_closest_marker("listening") or not pass_of(config):
            return not pass_of(config)
        is_unfit = pass_of(config) == "--no-shim" and item.get_closest_marker("shim")
        return lies_in(item, REPEATED[pass_of(config)]) and not is_unfit

    items[:] = filter(is_wanted, items)
    for item in items:
        is_slow = item.get_closest_marker("slow") or (
            lies_in(item, SLOW_TO_REPEAT) and not item.get_closest_marker("installed")
        )
        if pass_of(config) and is_slow:
            item.add_marker(pytest.mark.long)
        if marker := item.get_closest_marker("gpu" if runtime.SIMULATED else "simulator"):
            needed = "a GPU" if runtime.SIMULATED else "the simulator"
            item.add_marker(pytest.mark.skip(reason=f"needs {needed}: {marker.args[0]}"))


def pytest_collection_finish():
    """Each of the tests' many collections would otherwise walk all that PyTorch has imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    is_repeat = not item.get_closest_marker("installed")
    runtime.prelude = PRELUDES.get(pass_of(item.config), "") if is_repeat else ""
    needs_shim = item.get_closest_marker("shim") and not item.get_closest_marker("no_shim")
    if needs_shim and not runtime.has_shim():
        pytest.skip("needs a PyTorch that has a shim")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Stalls a stream beside the test. A real GPU may run host functions one at a time.

    With no shim, a wait for a tree is a wait for the whole GPU.
    """
    has_bystander = lies_in(item, "loader/") or (lies_in(item, "transfer/") and runtime.has_shim())
    if not (runtime.SIMULATED and has_bystander):
        return (yield)
    with runtime.bystander.stalling():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def from_before_install(request):
    """What PyTorch's own allocator made, for the tests to use up."""
    if not request.config.getoption("--installed"):
        return None
    import torch

    earlier = {"tensor": torch.full((runtime.MIB,), 5, dtype=torch.uint8).pin_memory()}
    if not runtime.SIMULATED:
        earlier["graph"] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(earlier["graph"]):
            torch.ones(1, device="cuda")
    try:
        pinpool.torch.install()
    except pinpool.UnsupportedError as error:
        if "supports PyTorch" not in str(error):
            raise
        pytest.skip(str(error))
    return earlier


@pytest.fixture
def pool():
    made = pinpool.Pool()
    yield made
    gc.collect()
    made.close()


@pytest.fixture
def stream():
    return runtime.Stream()


@pytest.fixture(
    params=[{}, {"pin_memory": True}, {"device": "cuda"}], ids=["plain", "pinned", "device"]
)
def mode(request):
    return request.param
