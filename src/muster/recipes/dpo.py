"""Tune a causal language model on preference pairs, with direct preference optimization (DPO).

    muster run -n 2 -m muster.recipes.dpo --preset chat --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data_path pairs.jsonl --per_device_train_batch_size 1 --output_dir out

It takes the flags of DeepSpeed-Chat's DPO step. The same command resumes from the newest checkpoint in --output_dir.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch

# isort: split
# peft is imported here so that a warm start loads it once. It follows torch, because with torchao it initialises CUDA.
import peft  # noqa: F401
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from muster.recipes import deepspeed_chat_flags, tuning
from muster.recipes.flags import NON_NEGATIVE_FLOAT, number
from muster.training import attention, flops, lora, losses, parallel, precision, preferences
from muster.training.backend import Backend
from muster.training.config import Batch, Loss, Objective
from muster.training.distributed import World, run

# Takes the targets and the model's arguments, and returns the cross entropy at each labeled position.
Reference = Callable[[Any, dict[str, Any]], Any]


def main(world: World) -> None:
    """Tune the model that the command line names, and export it."""
    args = parse(world)
    tokenizer = tuning.load_tokenizer(args)
    train, valid = tuning.read_pairs(args, tokenizer)
    model = tuning.build_model(args, tokenizer, tuning.load_pretrained(args, tokenizer, AutoModelForCausalLM))
    policy, operations = model.source.model, flops.per_token(model.module, forward_passes=2)

    world.join()
    backend = tuning.build_backend(args, model, world, texts=2, reference=not args.only_optimize_lora)
    in_one_row = attention.Probe(policy, policy.get_output_embeddings(), backend, world).use_lengths(args.max_seq_len)
    if args.only_optimize_lora:
        reference = without_adapters(policy, backend, world)
    else:
        reference = frozen_copy(args, tokenizer, policy, backend, world)
    objective = build_objective(args, policy, reference, in_one_row, world)._replace(flops_per_token=operations)
    training = tuning.start_training(args, model, backend, objective, train, world)
    tuning.train_on_pairs(args, training, valid, world)

    rows = (train[index] for index in tuning.sample_of(train))
    tuning.stop_where_answers_end(
        model, tokenizer, [row["input_ids"][: row["lengths"][0]].tolist() for row in rows], world
    )
    tuning.save_result(args, model, backend, tokenizer, world)


def build_objective(
    args: argparse.Namespace, policy: Any, reference: Reference, in_one_row: bool, world: World
) -> Objective:
    """Return the loss of a pair: -log sigmoid(chosen reward - rejected reward).

    An answer's reward is beta times the amount by which training has raised its log probability.
    """
    head = policy.get_output_embeddings()

    def loss(wrapped: Any, batch: Batch) -> Loss:
        pairs = preferences.pairs_of(batch)
        texts = [text for pair in pairs for text in (pair.chosen, pair.rejected)]
        inputs, starts = preferences.lay_out(texts, in_one_row=in_one_row)
        # What both texts start with adds the same to both rewards, so it needs no logits.
        targets, counts = torch.full((inputs["input_ids"].numel(),), losses.IGNORED), []
        for index, (text, start) in enumerate(zip(texts, starts, strict=True)):
            first = max(pairs[index // 2].divergence, 1)
            targets[start + first - 1 : start + len(text) - 1] = text[first:]
            counts.append(len(text) - first)

        with torch.no_grad():
            before = reference(targets, inputs)
        gains = before - losses.cross_entropy(wrapped, head, targets, world, **inputs)
        rewards = args.beta * torch.stack([own.sum() for own in gains.split(counts)])
        margins, flipped = rewards[::2] - rewards[1::2], args.label_smoothing
        summed = -((1 - flipped) * F.logsigmoid(margins) + flipped * F.logsigmoid(-margins)).sum()
        return preferences.loss_of(batch, summed, rewards)

    return Objective(loss, preferences.count_pairs, preferences.count_tokens)


def without_adapters(policy: Any, backend: Backend, world: World) -> Reference:
    """Return the model itself, with its adapters switched off, as the reference. That takes no more memory."""

    def reference(targets: Any, inputs: dict[str, Any]) -> Any:
        was_training = policy.training
        policy.eval()
        with lora.switched_off(policy):
            result = losses.cross_entropy(backend.model, policy.get_output_embeddings(), targets, world, **inputs)
        policy.train(was_training)
        return result

    return reference


def frozen_copy(args: argparse.Namespace, tokenizer: Any, policy: Any, backend: Backend, world: World) -> Reference:
    """Load the pretrained model a second time, sharded like the first, as the reference."""
    source = tuning.load_pretrained(args, tokenizer, AutoModelForCausalLM)
    model = source.model.requires_grad_(False)
    model.config._attn_implementation = policy.config._attn_implementation
    layout = tuning.layout_of(args, offload=(args.offload or args.offload_reference_model) and world.on_gpu)
    parallel.parallelize(model, layout, world, backend.precision, source.fill)

    def reference(targets: Any, inputs: dict[str, Any]) -> Any:
        with precision.autocast(backend.precision, world):
            return losses.cross_entropy(model, model.get_output_embeddings(), targets, world, **inputs)

    return reference


def parse(world: World) -> argparse.Namespace:
    """Parse and check the command line."""
    flags = deepspeed_chat_flags.create("dpo", __doc__, step=2, rate=1e-6, lora_rate=1e-5)
    flags.flag(
        "--beta", type=NON_NEGATIVE_FLOAT, default=0.1, help="the higher, the closer the model stays to the original"
    )
    flags.flag(
        "--label_smoothing",
        type=number(float, 0, 0.5),
        default=0.0,
        help="the share of pairs taken to be the wrong way round",
    )
    flags.switch("--offload_reference_model", help="keep the reference model in CPU memory; no effect without a GPU")
    flags.set_defaults(dropout=0.0)  # dropout in the policy alone would pass for a reward
    return deepspeed_chat_flags.parse(flags, 2, world)


if __name__ == "__main__":
    run(main)
