"""A rank of test_trainers.py: `trainer_runs.py DIRECTORY` compares converted models with torch's in each trainer."""

import copy
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from support import Model, assert_same_weights, generate_batch, take_step
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import embersync
import embersync.torch as et

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
ITEMS, TAGS, TARGETS = generate_batch(0, size=96)
SAMPLES = [{"items": ITEMS[index], "tags": TAGS[index], "labels": TARGETS[index]} for index in range(96)]


class LabelledModel(Model):
    def forward(self, items, tags, labels):
        return {"loss": super().forward(items, tags, labels)}


def build_model(convert):
    torch.manual_seed(0)
    return convert(LabelledModel(nn))


def create_loader():
    return torch.utils.data.DataLoader(SAMPLES, batch_size=8)


class LightningModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def run_lightning(convert, directory):
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options |= {"devices": WORLD_SIZE, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    for epoch_count in (1, 2):
        module = LightningModel(build_model(convert))
        trainer = lightning.Trainer(max_epochs=epoch_count, default_root_dir=directory, **options)
        trainer.fit(module, create_loader(), ckpt_path=next(directory.glob("checkpoints/*"), None))
    assert trainer.global_step == 12 // WORLD_SIZE
    return module


def run_hugging_face(convert, directory):
    options = {"use_cpu": True, "disable_tqdm": True, "ddp_backend": "gloo" if WORLD_SIZE > 1 else None}
    # The default learning rate would change no weight by much more than the tolerance.
    arguments = transformers.TrainingArguments(directory, learning_rate=0.01, save_steps=5, **options)
    for checkpoint in (None, str(directory / "checkpoint-5")):
        model = build_model(convert)
        transformers.Trainer(model, arguments, train_dataset=SAMPLES).train(checkpoint)
    return model


def check_pretrained_model(directory):
    """A model of `transformers` with a tied head trains and is saved as its original is."""
    config = transformers.GPT2Config(vocab_size=40, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = 0
    samples = [{"input_ids": tags % 40, "labels": tags % 40} for tags in TAGS[:16]]
    saved_models = []
    for convert in (lambda model: model, et.convert):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(directory, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
        trainer = transformers.Trainer(convert(transformers.GPT2LMHeadModel(config)), arguments, train_dataset=samples)
        trainer.train()
        trainer.save_model()
        saved_models.append(copy.deepcopy(transformers.GPT2LMHeadModel.from_pretrained(directory).transformer.wte))
    assert_same_weights(*saved_models, 1e-4)


def run_accelerate(convert, directory):
    for is_resumed in (False, True):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), build_model(convert)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        wrapped_model, optimizer, loader = accelerator.prepare(model, optimizer, create_loader())
        if is_resumed:
            accelerator.load_state(directory)
        for batch in loader:
            with accelerator.accumulate(wrapped_model):
                accelerator.backward(wrapped_model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapped_model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(directory)
        accelerator.wait_for_everyone()
    return model


def run_fsdp(convert, directory):
    """Also resumes through `torch.distributed.checkpoint`."""
    for is_resumed in (False, True):
        model = build_model(convert)
        fully_shard(model, ignored_params=set(model.tables()) if convert is et.convert else None)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if is_resumed:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=directory)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for step in range(3):
            take_step(model(*generate_batch(2 * step + dist.get_rank()))["loss"], optimizer)
        if not is_resumed:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=directory)
    weights = {key: getattr(value, "full_tensor", value.clone)() for key, value in model.state_dict().items()}
    (gathered_model := LabelledModel(nn)).load_state_dict(weights)
    return gathered_model


def check_fsdp_names_ignored_params():
    for model in (build_model(et.convert), nn.Sequential(et.Embedding(None, 2))):
        try:
            fully_shard(model)
        except NotImplementedError as error:
            assert "ignored_params" in str(error)
        else:
            raise AssertionError("fully_shard accepted a table")


def check_table_over_4_gib(directory):
    """The table has 4.3 GB, of which only the written rows take memory."""

    def build_large_model():
        model = build_model(lambda model: model)
        model.items = et.Embedding(2**27 + 1, 8)
        return model

    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "default_root_dir": directory}
    module = LightningModel(build_large_model())
    lightning.Trainer(max_epochs=1, gradient_clip_val=0.1, **options).fit(module, create_loader())
    expected, module = module.model.items(ITEMS).detach(), None
    resumed_module = LightningModel(build_large_model())
    checkpoint = next(directory.glob("checkpoints/*"))
    lightning.Trainer(max_epochs=1, **options).fit(resumed_module, create_loader(), ckpt_path=checkpoint)
    assert torch.equal(resumed_module.model.items(ITEMS), expected) and resumed_module.model.items.table.steps == 12

    accelerator, model = accelerate.Accelerator(cpu=True), resumed_module.model
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    accelerator.save_state(directory / "accelerate")
    take_step(model(ITEMS, TAGS, TARGETS)["loss"], optimizer)
    assert not torch.allclose(model.items(ITEMS), expected)
    accelerator.load_state(directory / "accelerate")
    torch.testing.assert_close(model.items(ITEMS), expected)


def main(directory):
    runs = [run_lightning, run_hugging_face, run_accelerate] + [run_fsdp] * (WORLD_SIZE > 1)
    initial_weights = copy.deepcopy(build_model(lambda model: model).items.weight)
    for run in runs:
        reference = run(lambda model: model, directory / f"{run.__name__}-torch")
        model = run(et.convert, directory / run.__name__)
        assert_same_weights(reference, model, 1e-4)
        assert (getattr(model, "model", model).items.weight - initial_weights).abs().max() > 0.01
        print(f"{run.__name__} matches on {embersync.connect().size} ranks\n", end="", flush=True)
    if WORLD_SIZE > 1:
        check_fsdp_names_ignored_params()
        dist.destroy_process_group()
    else:
        check_pretrained_model(directory / "pretrained")
        embersync.connect().finish()
        embersync.connect(max_memory=64 << 30)
        check_table_over_4_gib(directory / "large")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
