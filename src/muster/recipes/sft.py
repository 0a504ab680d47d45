"""Supervised fine-tuning, with or without LoRA: step 1 of DeepSpeed-Chat, with its flags.

    muster run -n 2 -m muster.recipes.sft --model_name_or_path distilbert/distilgpt2 --data_path chats/ \\
        --data_split 10,0,0 --lora_dim 8 --lora_module_name transformer.h. --only_optimize_lora --output_dir out

The same command resumes from the newest checkpoint in --output_dir.
"""

import argparse
import importlib.util
import math
from typing import Any

import peft  # noqa: F401  (imported here so that a warm start loads it once)
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from muster import data, formatting
from muster.errors import UsageError
from muster.recipes.flags import AMOUNT, COUNT, NATURAL, SEED, SHARE, Flags, flags_among
from muster.training import lora, losses, packing_probe, precision, pretrained
from muster.training.backend import Adam, Engine, TorchEngine
from muster.training.config import Course, Keeping, Objective, folder_of
from muster.training.distributed import World, run
from muster.training.loop import Training
from muster.training.parallel import Layout

SCHEDULES = ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup")


def main(world: World) -> None:
    args = parse(world)
    output = folder_of(args.output_dir)
    pretrained.check_apart(args.model_name_or_path, output)

    tokenizer = pretrained.load(AutoTokenizer, args.model_name_or_path)
    if args.add_eot_token:
        tokenizer.add_tokens([args.eot_token], special_tokens=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    train, valid = data.prompt_datasets(
        args.data_path,
        tokenizer,
        split=args.data_split,
        seed=args.seed,
        max_seq_len=args.max_seq_len,
        sft_only=args.sft_only_data_path,
        answers_only=args.answers_only,
        columns=args.columns,
        skip_malformed=args.skip_malformed,
    )
    rows = data.pack(train, args.max_seq_len) if args.pack else train

    model, identity = build_model(args, tokenizer)
    together = packing_probe.probe(model) if args.pack else None
    head = model.get_output_embeddings()

    def loss(wrapped: Any, batch: dict[str, Any], targets: Any) -> tuple[Any, None]:
        # Padding is on the right, where no earlier token can see it, so it needs no mask.
        inputs = {"input_ids": batch["input_ids"]}
        if together and "position_ids" in batch:
            inputs = together(batch["input_ids"], batch["position_ids"])
        return losses.summed(wrapped, head, targets, **inputs), None

    world.join()
    engine = build_engine(model, args, world)
    course = Course(
        rows,
        micro_batch=args.per_device_train_batch_size,
        global_batch=args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size,
        seed=args.seed,
        peak_rate=args.lora_learning_rate if args.only_optimize_lora else args.learning_rate,
        schedule=lambda training: schedule(args, training.step, training.total),
        epochs=args.num_train_epochs or (None if args.max_steps else 1),
        steps=args.max_steps,
        batch_follows_ranks=True,
    )
    about_data = flags_among(args, "max_seq_len", "pack", "answers_only")
    about_data |= {"seed": args.seed, "rows": len(rows), "fingerprint": rows.fingerprint}
    keeping = Keeping(
        output,
        {"model": identity, "data set": about_data},
        args.save_interval,
        args.keep_checkpoints,
        tensorboard=folder_of(args.tensorboard_path) if args.enable_tensorboard else None,
        log_interval=1 if args.print_loss else None,
    )
    objective = Objective(lambda batch: losses.next_tokens(batch["labels"]), loss, useful_tokens)
    training = Training(engine, objective, course, keeping, world)

    for step in training.steps():
        if training.between_epochs and args.eval and len(valid):
            mean = training.evaluate(valid, args.per_device_eval_batch_size)
            training.reporter.evaluation(step, "valid", loss=mean, perplexity=losses.perplexity(mean))
    training.reporter.close()

    if output is None:
        world.notice("nothing was saved, since there is no --output_dir")
        return
    weights = engine.whole_weights()
    if world.rank == 0:
        result, _ = build_model(args, tokenizer)
        pretrained.put(result, weights)
        with pretrained.exporting(output, world) as folder:
            if args.lora_dim:
                result.save_pretrained(folder / "adapter", save_embedding_layers=args.add_eot_token)
            if args.lora_dim and not args.only_optimize_lora:
                world.notice("layers without an adapter were trained too, so only the merged model is the whole result")
            (result.merge_and_unload() if args.lora_dim else result).save_pretrained(folder)
            tokenizer.save_pretrained(folder)


def build_model(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, dict[str, Any]]:
    config = pretrained.config(args.model_name_or_path, args.dropout)
    if args.max_seq_len > (limit := getattr(config, "max_position_embeddings", None) or math.inf):
        raise UsageError(f"--max_seq_len is {args.max_seq_len}, and this model takes {limit}", hint=f"use {limit}")
    torch.manual_seed(args.seed)
    model = pretrained.load(AutoModelForCausalLM, args.model_name_or_path, config=config, dtype=torch.float32)
    identity = pretrained.identity(model) | {"tokens": len(tokenizer)}
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    if args.gradient_checkpointing:
        pretrained.recompute_activations(model)
    if args.lora_dim:
        only = args.only_optimize_lora
        model = lora.adapt(model, args.lora_module_name, args.lora_dim, args.lora_alpha, only_adapters=only)
        identity["LoRA"] = (
            f"rank {args.lora_dim}, alpha {args.lora_alpha:g}, on {args.lora_module_name}" + ", alone" * only
        )
    return model, identity


def build_engine(model: Any, args: argparse.Namespace, world: World) -> Engine:
    def rates(name: str, parameter: Any) -> tuple[float, float]:
        rate = args.lora_learning_rate if "lora_" in name else args.learning_rate
        return rate, args.weight_decay if parameter.ndim > 1 else 0.0

    adam = Adam(rates, betas=(0.9, 0.95), clip=1.0)
    kind = precision.choose(args.dtype, world)
    if args.offload and not world.on_gpu:
        world.notice("--offload has no effect: everything is on the CPU already")
    offload = args.offload and world.on_gpu
    if args.deepspeed and importlib.util.find_spec("deepspeed"):
        from muster.training.backend_deepspeed import DeepSpeedEngine

        return DeepSpeedEngine(model, adam, args.zero_stage, offload, world, kind)
    if args.deepspeed:
        world.notice(
            f"DeepSpeed is not installed, so torch does the same work; to use it, {formatting.install('deepspeed')}"
        )
    layout = Layout(
        "full" if args.zero_stage == 3 else "gradients" if args.zero_stage else "replicated", offload=offload
    )
    return TorchEngine(model, adam, layout, world, kind)


def schedule(args: argparse.Namespace, step: int, total: int) -> float:
    """transformers' own, as a function of the step alone."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=max(args.learning_rate, 1e-6))
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, args.num_warmup_steps, total)
    return float(scheduler.lr_lambdas[0](step))


def useful_tokens(batch: dict[str, Any]) -> int:
    return int(batch["attention_mask"].sum() if "attention_mask" in batch else packing_probe.used(batch))


def parse(world: World) -> argparse.Namespace:
    flags = Flags("sft", __doc__)
    flag, switch = flags.flag, flags.switch
    flag("--data_path", nargs="+", default=["Dahoas/rm-static"], help="named sets, folders or files")
    flag("--data_split", default="2,4,4", help="the shares of DeepSpeed-Chat's three steps; this is the first")
    flag("--sft_only_data_path", nargs="*", default=[], help="sets of which every row is used")
    flag("--columns", nargs="+", metavar="NAME", help="in place of prompt and chosen; or messages, for chats")
    switch("--answers_only", help="leave prompts out of the loss")
    switch("--skip_malformed", help="count malformed rows, and go on")
    switch("--pack", help="fill each row with whole examples")
    flag("--max_seq_len", type=COUNT, default=512)
    switch("--add_eot_token", help="add --eot_token to the vocabulary")
    flag("--eot_token", default="<|endoftext|>")
    flag("--seed", type=SEED, default=1234)

    flag("--model_name_or_path", required=True)
    flag("--dropout", type=SHARE, help="in place of the model's own")
    flag("--dtype", choices=("auto", *precision.TYPES), default="auto", help="auto: the best that the device has")
    switch("--gradient_checkpointing")
    flags.folder("--output_dir", help="for the model, its checkpoints and metrics.jsonl")

    flag("--per_device_train_batch_size", type=COUNT, default=16)
    flag("--per_device_eval_batch_size", type=COUNT, default=16)
    flag("--learning_rate", type=AMOUNT, default=1e-3)
    flag("--weight_decay", type=AMOUNT, default=0.0)
    flag("--num_train_epochs", type=COUNT, help="(1, or as many as --max_steps takes)")
    flag("--max_steps", type=COUNT)
    flag("--gradient_accumulation_steps", type=COUNT, default=1)
    flag("--num_warmup_steps", type=NATURAL, default=0)
    flag("--lr_scheduler_type", choices=SCHEDULES, default="cosine")
    flag("--save_interval", type=COUNT, default=500, help="steps between checkpoints")
    flag("--keep_checkpoints", type=COUNT, default=2)
    switch("--eval", default=True, help="evaluate at the start, and after each epoch")

    flag("--zero_stage", type=int, choices=range(4), default=0)
    switch("--offload")
    switch("--deepspeed", "--deepscale", help="use the DeepSpeed engine, if it is installed")
    flag("--lora_dim", type=NATURAL, default=0)
    flag("--lora_alpha", type=AMOUNT, default=1.0, help="adapters are scaled by this over --lora_dim")
    flag("--lora_module_name", default="decoder.layers.", help="part of the name of each layer to adapt")
    switch("--only_optimize_lora")
    flag("--lora_learning_rate", type=AMOUNT, default=5e-4)

    switch("--enable_tensorboard")
    flags.folder("--tensorboard_path", default="step1_tensorboard")
    switch("--print_loss", help="a line for every step")
    switch("--compute_fp32_loss", help="no effect: the loss always is")
    flag("--data_output_path", help="no effect: tokens are cached in $MUSTER_CACHE")
    flag("--local_rank", type=int, help="no effect: LOCAL_RANK is read")
    flag("--deepspeed_config", "--deepscale_config", help="refused, as DeepSpeed-Chat refuses it")
    args = flags.parse()
    if args.deepspeed_config:
        raise UsageError(
            "--deepspeed_config cannot be used: the flags make the config", hint="use --zero_stage and --dtype"
        )
    if args.columns and args.columns != ["messages"] and len(args.columns) != 2:
        raise UsageError("--columns takes the prompt's and the answer's", hint="for chats, write --columns messages")
    if "data_split" not in flags.given:
        world.notice("as in DeepSpeed-Chat, only a fifth of the rows are used; --data_split 1,0,0 takes all")
    if args.only_optimize_lora and not args.lora_dim:
        world.notice("--only_optimize_lora has no effect without --lora_dim")
        args.only_optimize_lora = False
    return args


if __name__ == "__main__":
    run(main)
