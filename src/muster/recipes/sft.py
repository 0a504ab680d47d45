"""Fine-tune a causal language model, with or without LoRA. This is step 1 of DeepSpeed-Chat, with its flags.

    muster run -n 2 -m muster.recipes.sft --preset chat --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data_path chats.jsonl --per_device_train_batch_size 2 --output_dir out

Without --preset, the defaults are DeepSpeed-Chat's.
The same command resumes from the newest checkpoint in --output_dir.
"""

import argparse
from typing import Any

import torch

# isort: split
# peft is imported here so that a warm start loads it once. It follows torch, because with torchao it initialises CUDA.
import peft  # noqa: F401
from transformers import AutoModelForCausalLM

from muster import data
from muster.recipes import deepspeed_chat_flags, tuning
from muster.training import attention, flops, losses
from muster.training.backend import Backend
from muster.training.config import Batch, Loss, Objective
from muster.training.distributed import World, run


def main(world: World) -> None:
    """Fine-tune the model that the command line names, and export it."""
    args = parse(world)
    tokenizer = tuning.load_tokenizer(args)
    train, valid = tuning.read_datasets(
        args, tokenizer, sft_only=args.sft_only_data_path, answers_only=args.answers_only
    )
    rows = data.pack(train, args.max_seq_len) if args.pack else train
    model = tuning.build_model(args, tokenizer, tuning.load_pretrained(args, tokenizer, AutoModelForCausalLM))
    operations = flops.per_token(model.module)

    world.join()
    backend = tuning.build_backend(args, model, world)
    objective = build_objective(args, model.source.model, backend, world)._replace(flops_per_token=operations)
    training = tuning.start_training(args, model, backend, objective, rows, world)

    for step in training.steps():
        if training.between_epochs and args.eval and len(valid):
            mean = training.evaluate(valid, args.per_device_eval_batch_size)["loss"]
            training.reporter.evaluation(step, "valid", loss=mean, perplexity=losses.perplexity(mean))
    training.reporter.close()

    labels = (train[index]["labels"] for index in tuning.sample_of(train))
    tuning.stop_where_answers_end(model, tokenizer, [each[each != losses.IGNORED].tolist() for each in labels], world)
    tuning.save_result(args, model, backend, tokenizer, world)


def build_objective(args: argparse.Namespace, model: Any, backend: Backend, world: World) -> Objective:
    """Return the next-token loss. For packed rows, first find a way to call the model that keeps documents apart."""
    head = model.get_output_embeddings()
    if args.pack:
        probe = attention.Probe(model, head, backend, world)
        packed_inputs = probe.choose(args.max_seq_len, varlen_kernel=args.varlen_attention)

    def loss(wrapped: Any, batch: Batch) -> Loss:
        if "position_ids" in batch:
            inputs = packed_inputs(batch["input_ids"], batch["position_ids"])
        else:  # padding is on the right, where no earlier token can attend to it, so it needs no mask
            inputs = {"input_ids": batch["input_ids"]}
        return Loss(losses.cross_entropy(wrapped, head, losses.next_tokens(batch["labels"]), world, **inputs).sum())

    return Objective(loss, lambda batch: losses.count_labels(batch["labels"][:, 1:]), useful_tokens)


def useful_tokens(batch: Batch) -> int:
    """Count the tokens of a batch that are not padding."""
    if "attention_mask" in batch:
        return int(batch["attention_mask"].sum())
    # In a packed row, what follows the last label is padding.
    labeled = batch["labels"] != losses.IGNORED
    return int((labeled * torch.arange(1, labeled.shape[1] + 1)).amax(1).sum())


def parse(world: World) -> argparse.Namespace:
    """Parse and check the command line."""
    flags = deepspeed_chat_flags.create("sft", __doc__, step=1, rate=1e-3)
    flags.flag(
        "--sft_only_data_path", nargs="*", default=[], help="more datasets, used whole whatever --data_split says"
    )
    flags.switch("--answers_only", negatable=True, help="leave prompts out of the loss")
    flags.switch(
        "--varlen_attention", help="with --pack on a GPU, attend in one call of torch's variable-length kernel"
    )
    return deepspeed_chat_flags.parse(flags, 1, world)


if __name__ == "__main__":
    run(main)
