import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from support import net
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

EPOCH, EPOCHS = 40, 4
TWO = pytest.mark.memleak(ranks=2)
pytestmark = [
    pytest.mark.memleak(device="cpu"),
    pytest.mark.parametrize(
        ("leak", "ranks"),
        [
            *(pytest.param(leak, 1, id=f"{leak}-one") for leak in ("none", "step", "epoch")),
            *(pytest.param(leak, 2, id=f"{leak}-two", marks=TWO) for leak in ("none", "step")),
        ],
    ),
]


class Metric:
    def __init__(self, leak):
        self.leak, self.kept = leak, []

    def update(self, when):
        if when == self.leak:
            length = 5000 * (EPOCH if when == "epoch" else 1)
            self.kept.append(torch.ones(length))  # culprit: metric


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels=None):
        return {"loss": self.net(x).square().mean()}


def samples(ranks):
    return [{"x": torch.full((16,), index / 100)} for index in range(2 * EPOCH * ranks)]


def test_lightning(memleak, leak, ranks, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, batch_size=2)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Callback(lightning.Callback, Metric):
        def on_train_batch_end(self, *_):
            self.update("step")

        def on_train_epoch_end(self, *_):
            self.update("epoch")

    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=[Callback(leak)],
        default_root_dir=tmp_path,
    )
    with memleak.watch():
        trainer.fit(Module(), DataLoader(samples(ranks), batch_size=2))


def test_transformers(memleak, leak, ranks, tmp_path):
    class Callback(TrainerCallback, Metric):
        def on_step_end(self, *_, **__):
            self.update("step")

        def on_epoch_end(self, *_, **__):
            self.update("epoch")

    transformers.set_seed(0)
    arguments = TrainingArguments(
        str(tmp_path), num_train_epochs=EPOCHS, per_device_train_batch_size=2, use_cpu=True
    )
    trainer = Trainer(Model(), arguments, train_dataset=samples(ranks), callbacks=[Callback(leak)])
    with memleak.watch():
        trainer.train()


def test_accelerate(memleak, leak, ranks):
    accelerator, model, metric = Accelerator(cpu=True), Model(), Metric(leak)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(samples(ranks), batch_size=2)
    )
    with memleak.watch(optimizer):
        for _ in range(EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                metric.update("step")
            metric.update("epoch")
