"""Trainers that would run for days, with an evaluation every 400 steps."""

import lightning
import pytest
import torch
from support import net
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

pytestmark = [pytest.mark.memleak(device="cpu"), pytest.mark.parametrize("size", [0, 8_000_000])]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels=None):
        return {"loss": self.net(x).square().mean()}


def test_lightning(memleak, size, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.outputs = Model(), []

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def validation_step(self, batch):
            self.outputs.append(bytes(size))  # culprit: lightning

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=10**4, accelerator="cpu", default_root_dir=tmp_path, **quiet
    )
    with memleak.watch(stop=True):
        trainer.fit(Module(), DataLoader(torch.ones(400, 16)), DataLoader(torch.ones(1, 16)))


def test_transformers(memleak, size, tmp_path):
    kept = []

    class Callback(TrainerCallback):
        def on_evaluate(self, *_, **__):
            kept.append(bytes(size))  # culprit: transformers

    arguments = TrainingArguments(
        str(tmp_path),
        max_steps=10**6,
        eval_strategy="steps",
        eval_steps=400,
        logging_steps=400,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"x": torch.ones(16), "labels": 0}] * 800
    trainer = Trainer(
        Model(), arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Callback()]
    )
    with memleak.watch(stop=True):
        trainer.train()
