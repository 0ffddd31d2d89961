"""Pinned tensors from a pool, beside PyTorch's own."""

import pytest
import torch

import pinpool
from runtime import MIB, eventually, has_shim


@pytest.mark.parametrize("shape", [(), 7, (2, 0), torch.Size([3, 5]), [1, 2, 3]])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_empty_is_as_pytorchs(pool, shape, dtype):
    ours, stock = (
        pinpool.torch.empty(shape, dtype=dtype, pool=pool),
        torch.empty(shape, dtype=dtype),
    )
    assert (ours.shape, ours.dtype, ours.stride()) == (stock.shape, stock.dtype, stock.stride())
    assert ours.is_pinned() or not ours.numel()
    assert pool.stats().live_bytes == stock.nbytes * has_shim()
    del ours
    assert pool.stats().live_bytes == 0


def test_an_empty_tensor_grows_into_pinned_memory():
    assert pinpool.torch.empty(0).resize_(100).is_pinned()


def test_empty_refuses_what_cannot_be():
    for shape, dtype in [(-1, None), ((2**40, 2**40), None), (3, torch.qint8)]:
        with pytest.raises(pinpool.InvalidError):
            pinpool.torch.empty(shape, dtype)


@pytest.mark.shim
def test_empty_keeps_to_the_budget():
    with pytest.raises(pinpool.BudgetError):
        pinpool.torch.empty(2**50, torch.uint8)


def from_a_loader(source):
    return next(iter(pinpool.torch.DataLoader([source], None, num_workers=1, pin_memory=True)))


def from_a_snapshot(source):
    return pinpool.torch.to_host(source.cuda(), pin_memory=True)


RESIZES = {
    "resize_": lambda tensor: tensor.resize_(3 * MIB),
    "the storage's": lambda tensor: tensor.untyped_storage().resize_(5 * MIB),
    "out=": lambda tensor: torch.cat(
        [torch.full((MIB,), 5, dtype=torch.uint8)] * 2, out=tensor[:0]
    ),
}


@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES)
@pytest.mark.parametrize(
    "make",
    [from_a_loader, from_a_snapshot, lambda x: pinpool.torch.empty(x.shape, x.dtype).copy_(x)],
)
def test_a_storage_grows_as_pytorchs_does(make, resize):
    source = torch.full((MIB,), 5, dtype=torch.uint8)
    ours, stock = make(source), torch.empty_like(source, pin_memory=True)
    resize(ours), resize(stock)
    assert type(ours.untyped_storage()) is torch.UntypedStorage
    assert ours.untyped_storage().nbytes() == stock.untyped_storage().nbytes() > MIB
    assert ours.is_pinned() and ours[:MIB].equal(source)


@pytest.mark.parametrize("move", [*RESIZES.values(), torch.Tensor.share_memory_])
def test_a_storage_that_moves_gives_its_block_back(pool, move):
    tensor = pinpool.torch.empty(MIB, torch.uint8, pool=pool).fill_(5)
    move(tensor)
    eventually(lambda: pool.stats().live_bytes == 0)
    assert tensor[:MIB].eq(5).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn])
def test_a_pool_copies_types_that_have_no_buffer(pool, dtype):
    source = torch.randint(256, (64,), dtype=torch.uint8).view(dtype)
    device, back = torch.empty_like(source, device="cuda"), pinpool.torch.empty(source.shape, dtype)
    pool.upload(device, source)
    pool.download(back, device)
    assert back.view(torch.uint8).equal(source.view(torch.uint8))
