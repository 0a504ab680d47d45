"""The peers' side of recipes.py: the same jobs with TRL's and transformers' trainers, at their usual settings."""

import csv
import json
import sys

import datasets
import peft
import torch.distributed as dist
import transformers

kind, model_name, path, output, steps, batch = sys.argv[1:]
settings = {
    "output_dir": output,
    "max_steps": int(steps),
    "per_device_train_batch_size": int(batch),
    "use_cpu": True,
    "ddp_backend": "gloo",
    "ddp_find_unused_parameters": False,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def counting(base):
    """Return a subclass of a trainer that counts the tokens of each step that are not padding."""

    class Counting(base):
        """A trainer that keeps the last step's count in `tokens`."""

        def training_step(self, model, inputs, *more):
            loss = super().training_step(model, inputs, *more)
            tokens = inputs["attention_mask"].sum()
            if kind == "seq2seq":
                tokens += (inputs["labels"] != -100).sum()
            dist.all_reduce(tokens)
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
        texts = [f" {row['question']} {row['answer']}" for row in map(json.loads, file)]
    trainer = counting(trl.SFTTrainer)(
        transformers.AutoModelForCausalLM.from_pretrained(model_name),
        trl.SFTConfig(**settings, max_length=512, pad_to_multiple_of=512 if kind == "padded" else None),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
trainer.add_callback(Stamp())
trainer.train()
