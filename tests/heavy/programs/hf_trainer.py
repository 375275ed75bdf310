"""A Hugging Face Trainer job that preprocesses, saves, evaluates and restarts its loader.

Sleep stands for compute. With a fault, the healthy pauses are left out.
"""

import argparse
import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--fault", choices=["stuck", "loader"])
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
RANK = int(os.environ["RANK"])
FAULT = args.fault if RANK == 1 else None
FAULT_AT, EPOCH_STEPS = 20, 30


def take(seconds):
    if not (args.fault or args.resume):
        time.sleep(seconds)


class Tokens(torch.utils.data.Dataset):
    def __init__(self, size, for_training):
        self.size, self.for_training, self.served = size, for_training, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.for_training and self.served == 0:
            take(8)  # Each epoch has new workers, which open their shards.
        self.served += 1
        if FAULT == "loader" and self.served == FAULT_AT * 4:
            time.sleep(900)  # loader
        ids = torch.randint(0, 100, (16,))
        return {"input_ids": ids, "labels": ids}


class Model(GPT2LMHeadModel):
    def save_pretrained(self, *args, **kwargs):
        super().save_pretrained(*args, **kwargs)
        take(9)


class Samples(TrainerCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            take(8)


class SlowTrainer(Trainer):
    def compute_loss(self, model, *args, **kwargs):
        time.sleep(0.05)
        if FAULT == "stuck" and self.state.global_step == FAULT_AT:
            time.sleep(900)  # stuck
        return super().compute_loss(model, *args, **kwargs)


settings = TrainingArguments(
    args.out,
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=45 if args.resume else 40,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=24,
    save_steps=35,
    dataloader_num_workers=1,
    report_to=[],
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
with settings.main_process_first():
    if RANK == 0:
        take(8)
config = GPT2Config(
    vocab_size=100, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = SlowTrainer(
    model=Model(config),
    args=settings,
    train_dataset=Tokens(EPOCH_STEPS * 4 * settings.world_size, for_training=True),
    eval_dataset=Tokens(32, for_training=False),
    callbacks=[Samples()],
)
trainer.train(resume_from_checkpoint=args.resume or None)
