"""Other people's models and trainers on a simulated GPU."""

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

pytestmark = pytest.mark.memleak(simulate="a10g", steps=4, warmup=1, max_mb_per_1k=float("inf"))
one_and_two = pytest.mark.parametrize(
    "ranks", [1, pytest.param(2, marks=pytest.mark.memleak(ranks=2))]
)
SAMPLES = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * 32


def llama():
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}],
    ids=["greedy", "sampled", "beams"],
)
def test_generate(memleak, options):
    model, prompts = llama().cuda().eval(), torch.full((2, 8), 5, device="cuda")
    mask = torch.ones_like(prompts)
    mask[0, :3] = 0
    for _ in memleak.steps():
        text = model.generate(prompts, attention_mask=mask, max_new_tokens=12, **options)
        assert text.shape == (2, 20)


@one_and_two
def test_trainer(memleak, tmp_path, ranks):
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=2,
        num_train_epochs=1,
        fp16=True,
        logging_steps=2,
        gradient_checkpointing=True,
    )
    trainer = transformers.Trainer(llama(), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES)
    with memleak.watch():
        assert trainer.train().global_step == 16 // ranks
        assert trainer.evaluate()["eval_loss"] > 0


@one_and_two
def test_lightning(memleak, tmp_path, ranks):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"precision": "16-mixed", "gradient_clip_val": 1, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(max_epochs=1, accelerator="gpu", devices=ranks, **options)
    with memleak.watch():
        trainer.fit(Module(), DataLoader(SAMPLES, batch_size=2))
    assert trainer.global_step == 16 // ranks


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(memleak, mode):
    compiled = torch.compile(lambda x: (x.sin() + 1).sum(0), mode=mode)
    values = torch.ones(1000, 100, device="cuda")
    for _ in memleak.steps():
        torch.zeros(100, device="cuda")  # The compiled code gets this block next.
        assert len(compiled(values).nonzero()) == 100
