"""Programs that know nothing of pinpool. "frameworks.py NAME..." prints what each one saw.

The simulator runs no kernels, so there the models stay on the CPU.
"""

import hashlib
import itertools
import os
import sys
import tempfile
import time

import torch
from torch.utils import data

SIMULATED = torch.cuda.is_available() and "Simulated" in torch.cuda.get_device_name()
WORKERS = {"num_workers": 2, "pin_memory": True}


def saw(*tensors):
    digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in tensors))
    os.write(1, f"saw {os.getenv('RANK')} {digest.hexdigest()}\n".encode())


class Noisy(data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"inputs": torch.randn(1 << 14) + index, "labels": index % 4}


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(24))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1 << 14, 4)

    def forward(self, inputs, labels):
        loss = torch.nn.functional.cross_entropy(self.layer(inputs), labels)
        saw(inputs, labels, loss)
        return {"loss": loss}


def under_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    has_ranks = "RANK" in os.environ  # NCCL refuses two on one GPU
    for resumes in (False, True):
        how = DataLoaderConfiguration(use_stateful_dataloader=resumes, dispatch_batches=False)
        accelerator = Accelerator(cpu=has_ranks, dataloader_config=how)
        for dataset, shuffles in ((Noisy(), True), (Stream(), False)):
            loader = accelerator.prepare(data.DataLoader(dataset, 4, shuffles, **WORKERS))
            for batch in [*loader, *skip_first_batches(loader, 2)]:
                assert batch["inputs"].device.type == accelerator.device.type
                saw(*batch.values())


def under_trainer():
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        for checkpoint in (None, f"{folder}/checkpoint-4"):
            arguments = TrainingArguments(
                folder,
                use_cpu=SIMULATED,
                num_train_epochs=2,
                dataloader_num_workers=2,
                save_steps=4,
                report_to="none",
                disable_tqdm=True,
            )
            arguments.dataloader_pin_memory = True  # which use_cpu turns off
            Trainer(Model(), arguments, train_dataset=Noisy()).train(checkpoint)


class Pictures(Noisy):
    transform = None

    def __getitem__(self, index):
        from PIL import Image

        pixels = torch.randint(256, (120, 140, 3), dtype=torch.uint8).numpy()
        return self.transform(Image.fromarray(pixels)), index % 4


def under_timm():
    import timm.data

    device = torch.device("cpu" if SIMULATED else "cuda")
    model = torch.nn.Linear(3 * 112 * 112, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for repeats in (False, True):
        how = {"device": device, "use_multi_epochs_loader": repeats, **WORKERS}
        loader = timm.data.create_loader(Pictures(), (3, 112, 112), 8, is_training=True, **how)
        for inputs, labels in [*loader, *loader]:
            loss = torch.nn.functional.cross_entropy(model(inputs.flatten(1)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            saw(inputs, labels, loss)


def lightning_module():
    import lightning

    class Module(Model, lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

        def train_dataloader(self):
            return data.DataLoader(Noisy(), 8, True, **WORKERS)

        def training_step(self, batch):
            return self(**batch)

    return Module()


def under_lightning():
    from lightning import Trainer

    accelerator = "cpu" if SIMULATED else "cuda"
    Trainer(accelerator=accelerator, devices=1, max_epochs=2, barebones=True).fit(
        lightning_module()
    )


def graphs():
    from torch_geometric.data import Data

    return [Data(torch.rand(99 * n, 64), torch.randint(99, (2, 50 * n))) for n in range(1, 25)]


def under_torch_geometric():
    from torch_geometric.loader import DataLoader

    for batch in DataLoader(graphs(), 4, True, **WORKERS):
        assert batch.x.is_pinned()
        batch = batch.to("cuda", non_blocking=True)
        saw(batch.x, batch.edge_index, batch.batch, batch.cpu()[1].x)


def under_torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (StatefulDataLoader(Noisy(), 8, True, **WORKERS) for _ in "12")
    saw(*next(iter(first)).values())
    second.load_state_dict(first.state_dict())
    for batch in second:
        saw(*batch.values())


def under_monai():
    import monai.data

    rows = [
        {"image": monai.data.MetaTensor(torch.rand(1, 300, 300), meta={"name": f"{n}.nii"}), "n": n}
        for n in range(12)
    ]
    loaders = [
        monai.data.DataLoader(monai.data.Dataset(rows), batch_size=2, shuffle=True, **WORKERS),
        monai.data.ThreadDataLoader(monai.data.Dataset(rows), batch_size=2, **WORKERS),
        monai.data.ThreadDataLoader(monai.data.Dataset(rows), use_thread_workers=True, **WORKERS),
    ]
    for batch in itertools.chain(*loaders):
        assert batch["image"].is_pinned() and batch["image"].is_batch
        saw(batch["image"], batch["n"], torch.tensor([*map(len, batch["image"].meta["name"])]))
    time.sleep(6)  # a worker's watch would end the process by now
    saw(torch.ones(1))


def under_speechbrain():
    from speechbrain.dataio.batch import PaddedBatch
    from speechbrain.dataio.dataloader import SaveableDataLoader

    rows = [{"id": str(n), "signal": torch.rand(40000 + 999 * n)} for n in range(12)]
    for workers in (0, 2):
        how = {"collate_fn": PaddedBatch, "num_workers": workers, "pin_memory": True}
        first, second = (SaveableDataLoader(rows, 2, **how) for _ in "12")
        batches = iter(first)
        saw(*next(batches).signal, *next(batches).signal)
        with tempfile.NamedTemporaryFile() as file:
            first._speechbrain_save(file.name)
            second._speechbrain_load(file.name, end_of_epoch=False)
        epochs = [list(second) for _ in "123"]
        assert [*map(len, epochs)] == [4, 6, 6]
        for batch in itertools.chain(*epochs):
            saw(*batch.signal, torch.tensor(batch.signal.data.is_pinned()))


def under_webdataset():
    import webdataset

    with tempfile.TemporaryDirectory() as folder:
        shards = [f"{folder}/{number}.tar" for number in range(3)]
        for shard in shards:
            with webdataset.TarWriter(shard) as writer:
                for n in range(6):
                    writer.write({"__key__": f"{n}", "pth": torch.rand(1 << 16), "cls": n})
        rows = webdataset.WebDataset(shards, shardshuffle=False).decode().to_tuple("pth", "cls")
        loader = webdataset.WebLoader(rows.batched(2), batch_size=None, **WORKERS)
        for inputs, labels in [*loader, *loader.unbatched().batched(3)]:
            saw(inputs, torch.as_tensor(labels), torch.tensor(inputs.is_pinned()))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[f"under_{name}"]()
