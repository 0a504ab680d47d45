"""The peers' side of recipes.py: the same jobs with TRL's and transformers' trainers, at their fastest settings.

Those are fp32 on a CPU, no recomputation of activations, fused AdamW, no logging, and packing where the trainer has it.
"""

import csv
import json
import sys

import datasets
import peft
import torch
import torch.distributed as dist
import transformers

kind, model_name, path, output, steps, batch, *variants = sys.argv[1:]
on_gpu = torch.cuda.is_available()
settings = {
    "output_dir": output,
    "max_steps": int(steps),
    "per_device_train_batch_size": int(batch),
    "use_cpu": not on_gpu,
    "ddp_backend": "nccl" if on_gpu else "gloo",
    "ddp_find_unused_parameters": False,
    "ddp_broadcast_buffers": False,
    "bf16": on_gpu,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
if "by_length" in variants:
    settings["train_sampling_strategy"] = "group_by_length"
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def useful_tokens(inputs):
    """Count the tokens of a batch that are not padding."""
    if kind == "seq2seq":
        return inputs["attention_mask"].sum() + (inputs["labels"] != -100).sum()
    if "attention_mask" in inputs:
        return inputs["attention_mask"].sum()
    # In a packed row, every token has a label but the first of each document.
    labeled = inputs["labels"] != -100
    return labeled.sum() + (labeled[:, 1:] & ~labeled[:, :-1]).sum()


def counting(base):
    """Return a subclass of a trainer that counts the tokens of each step that are not padding."""

    class Counting(base):
        """A trainer that keeps the last step's count in `tokens`."""

        def training_step(self, model, inputs, *more):
            tokens = useful_tokens(inputs).to(self.args.device)
            summing = dist.all_reduce(tokens, async_op=True) if dist.is_initialized() else None
            loss = super().training_step(model, inputs, *more)
            if summing:
                summing.wait()
            self.tokens = int(tokens)
            return loss

    return Counting


class Stamp(transformers.TrainerCallback):
    """Appends a line to metrics.jsonl after each step, as Muster's recipes do."""

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            with open(f"{output}/metrics.jsonl", "a") as file:
                print(json.dumps({"step": state.global_step, "tokens": trainer.tokens}), file=file)


if kind == "seq2seq":
    with open(path, newline="") as file:
        rows = datasets.Dataset.from_list(list(csv.DictReader(file)))

    def encode(rows):
        labels = tokenizer(rows["headline"], truncation=True, max_length=150)["input_ids"]
        return {**tokenizer(rows["text"], truncation=True, max_length=512), "labels": labels}

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name)
    trainer = counting(transformers.Seq2SeqTrainer)(
        model,
        transformers.Seq2SeqTrainingArguments(**settings),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        rows.map(encode, batched=True),
    )
else:
    import trl

    with open(path) as file:
        rows = list(map(json.loads, file))
    if kind == "sft":
        rows = [{"text": f" {row['question']} {row['answer']}"} for row in rows]
        base, config = trl.SFTTrainer, trl.SFTConfig(**settings, max_length=512, packing=True)
    else:
        rows = [{name: f" {row[name]}" for name in ("prompt", "chosen", "rejected")} for row in rows]
        base, config = trl.DPOTrainer, trl.DPOConfig(**settings, max_length=512)
    trainer = counting(base)(
        transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
trainer.add_callback(Stamp())
trainer.train()
