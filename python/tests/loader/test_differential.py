"""Generated loaders, batches and ways of calling: nothing tells ours from the stock one."""

import pytest

import differential

LOADERS_IN_A_TEST = 10
MODES = [
    pytest.param("plain", marks=pytest.mark.listening),
    "pinned",
    "device",
    pytest.param("patched", marks=[pytest.mark.installed, pytest.mark.shim]),
]
ROUNDS = [0, *(pytest.param(number, marks=pytest.mark.long) for number in range(1, 16))]


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("way", MODES)
def test_a_program_sees_what_it_sees_with_the_stock_loader(way, number):
    first = 1000 * len(way) + number * LOADERS_IN_A_TEST
    for seed in range(first, first + LOADERS_IN_A_TEST):
        found = differential.difference(seed, way)
        assert not found, found
