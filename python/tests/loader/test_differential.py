"""Generated loaders, batches and ways of calling: nothing tells ours from the stock one."""

import pytest

import differential

LOADERS_IN_A_TEST = 10


def cases():
    """The long ones run in one pass each."""
    for way in ("plain", "pinned", "device", "patched"):
        once = (
            [pytest.mark.installed, pytest.mark.shim]
            if way == "patched"
            else [pytest.mark.listening]
        )
        yield pytest.param(way, 0, marks=once if way in ("plain", "patched") else ())
        for number in range(1, 16):
            yield pytest.param(way, number, marks=[*once, pytest.mark.long])


@pytest.mark.parametrize(("way", "number"), [*cases()])
def test_a_program_sees_what_it_sees_with_the_stock_loader(way, number):
    first = 1000 * len(way) + number * LOADERS_IN_A_TEST
    for seed in range(first, first + LOADERS_IN_A_TEST):
        found = differential.difference(seed, way)
        assert not found, found
