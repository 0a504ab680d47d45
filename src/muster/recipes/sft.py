"""Fine-tune a causal language model, with or without LoRA. This is step 1 of DeepSpeed-Chat, with its flags.

    muster run -n 2 -m muster.recipes.sft --model_name_or_path distilbert/distilgpt2 --data_path chats/ \\
        --data_split 10,0,0 --lora_dim 8 --lora_module_name transformer.h. --only_optimize_lora --output_dir out

Flags without a description mean what they do in DeepSpeed-Chat.
The same command resumes from the newest checkpoint in --output_dir.
"""

import argparse
import importlib.util
import math
from pathlib import Path
from typing import Any

import torch

# isort: split
# peft is imported here so that a warm start loads it once. It follows torch, because with torchao it initialises CUDA.
import peft  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from muster import data, formatting
from muster.data.datasets.base import as_released
from muster.data.datasets.prompts import layouts
from muster.errors import UsageError
from muster.recipes.flags import (
    FRACTION,
    NON_NEGATIVE_FLOAT,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    SEED,
    Flags,
    describe_dataset,
)
from muster.training import lora, losses, packing_probe, precision, pretrained
from muster.training.backend import Adam, Backend, TorchBackend
from muster.training.config import CheckpointConfig, Objective, TrainConfig, optional_path
from muster.training.distributed import World, run
from muster.training.loop import Training
from muster.training.parallel import Layout, Sharding

SCHEDULES = ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup")
SHARDING_BY_ZERO_STAGE: dict[int, Sharding] = {0: "replicated", 1: "gradients", 2: "gradients", 3: "full"}


def main(world: World) -> None:
    """Fine-tune the model that the command line names, and export it."""
    args = parse(world)
    output = optional_path(args.output_dir)
    pretrained.check_output_differs(args.model_name_or_path, output)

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
        as_chat=args.as_chat,
        allow_lossy_template=args.allow_lossy_template,
    )
    rows = data.pack(train, args.max_seq_len) if args.pack else train

    model, identity = build_model(args, tokenizer)
    objective = build_objective(model, packed=args.pack)

    world.join()
    backend = build_backend(model, args, world)
    config = TrainConfig(
        rows,
        micro_batch=args.per_device_train_batch_size,
        global_batch=args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size,
        seed=args.seed,
        peak_lr=args.lora_learning_rate if args.only_optimize_lora else args.learning_rate,
        schedule=lambda training: schedule(args, training.step, training.total),
        epochs=args.num_train_epochs or (None if args.max_steps else 1),
        steps=args.max_steps,
        batch_follows_ranks=True,
    )

    def about(dataset: Any) -> dict[str, Any] | None:
        return None if dataset is None else describe_dataset(args, dataset, "max_seq_len", "pack", "answers_only")

    checkpointing = CheckpointConfig(
        output,
        {"model": identity, "data set": about(rows)},
        args.save_interval,
        args.keep_checkpoints,
        tensorboard=optional_path(args.tensorboard_path) if args.enable_tensorboard else None,
        log_interval=1 if args.print_loss else None,
        released_data=lambda: about(as_released(rows)),
    )
    training = Training(backend, objective, config, checkpointing, world)

    for step in training.steps():
        if training.between_epochs and args.eval and len(valid):
            mean = training.evaluate(valid, args.per_device_eval_batch_size)
            training.reporter.evaluation(step, "valid", loss=mean, perplexity=losses.perplexity(mean))
    training.reporter.close()

    if output is None:
        world.notice("nothing was saved, since there is no --output_dir")
    else:
        export(args, backend.gather_weights(), tokenizer, output, world)


def build_objective(model: Any, *, packed: bool) -> Objective:
    """Return the next-token loss. For packed rows, first find a way to call the model that keeps documents apart."""
    packed_inputs = packing_probe.probe(model) if packed else None
    head = model.get_output_embeddings()

    def loss(wrapped: Any, batch: dict[str, Any], targets: Any) -> tuple[Any, None]:
        # Padding is on the right, where no earlier token can attend to it, so it needs no mask.
        inputs = {"input_ids": batch["input_ids"]}
        if packed_inputs and "position_ids" in batch:
            inputs = packed_inputs(batch["input_ids"], batch["position_ids"])
        return losses.summed_cross_entropy(wrapped, head, targets, **inputs), None

    return Objective(lambda batch: losses.next_tokens(batch["labels"]), loss, useful_tokens)


def export(args: argparse.Namespace, weights: dict[str, Any], tokenizer: Any, output: Path, world: World) -> None:
    """Save the trained model and its tokenizer on rank 0. With LoRA, save both the merged model and the adapter."""
    if world.rank != 0:
        return
    result, _ = build_model(args, tokenizer)
    pretrained.set_weights(result, weights)
    with pretrained.exporting(output, world) as directory:
        if args.lora_dim:
            result.save_pretrained(directory / "adapter", save_embedding_layers=args.add_eot_token)
            if not args.only_optimize_lora:
                world.notice("layers without an adapter were trained too, so use the merged model and not adapter/")
            result = result.merge_and_unload()
        result.save_pretrained(directory)
        tokenizer.save_pretrained(directory)


def build_model(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, dict[str, Any]]:
    """Load the model and add any LoRA adapters. Also return the description that checkpoints must match."""
    model_config = pretrained.load_config(args.model_name_or_path, args.dropout)
    if args.max_seq_len > (limit := getattr(model_config, "max_position_embeddings", None) or math.inf):
        raise UsageError(
            f"--max_seq_len is {args.max_seq_len}, but this model accepts at most {limit} tokens",
            hint=f"use --max_seq_len {limit}",
        )
    torch.manual_seed(args.seed)
    model = pretrained.load(AutoModelForCausalLM, args.model_name_or_path, config=model_config, dtype=torch.float32)
    identity: dict[str, Any] = pretrained.identity(model)
    identity["tokens"] = len(tokenizer)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    if args.gradient_checkpointing:
        pretrained.recompute_activations(model)
    if args.lora_dim:
        only = args.only_optimize_lora
        model = lora.adapt(model, args.lora_module_name, args.lora_dim, args.lora_alpha, only_adapters=only)
        identity["LoRA"] = f"rank {args.lora_dim}, alpha {args.lora_alpha:g}, on {args.lora_module_name}"
        if only:
            identity["LoRA"] += ", alone"
    return model, identity


def build_backend(model: Any, args: argparse.Namespace, world: World) -> Backend:
    """Wrap the model in DeepSpeed if that is asked for and installed, or else in DDP or FSDP2."""

    def rates(name: str, parameter: Any) -> tuple[float, float]:
        rate = args.lora_learning_rate if "lora_" in name else args.learning_rate
        return rate, args.weight_decay if parameter.ndim > 1 else 0.0

    adam = Adam(rates, betas=(0.9, 0.95), clip=1.0)
    kind = precision.choose(args.dtype, world)
    if args.offload and not world.on_gpu:
        world.notice("--offload has no effect: everything is on the CPU already")
    offload = args.offload and world.on_gpu
    if args.deepspeed and importlib.util.find_spec("deepspeed"):
        from muster.training.backend_deepspeed import DeepSpeedBackend

        return DeepSpeedBackend(model, adam, args.zero_stage, offload, world, kind)
    if args.deepspeed:
        install = formatting.install("deepspeed")
        world.notice(f"DeepSpeed is not installed, so torch's DDP or FSDP2 is used instead; to use it, {install}")
    layout = Layout(SHARDING_BY_ZERO_STAGE[args.zero_stage], offload=offload)
    return TorchBackend(model, adam, layout, world, kind)


def schedule(args: argparse.Namespace, step: int, total: int) -> float:
    """Return the learning-rate multiplier of transformers' scheduler at a step, without keeping any state."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=max(args.learning_rate, 1e-6))
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, args.num_warmup_steps, total)
    return float(scheduler.lr_lambdas[0](step))


def useful_tokens(batch: dict[str, Any]) -> int:
    """Count the tokens of a batch that are not padding."""
    return int(batch["attention_mask"].sum() if "attention_mask" in batch else packing_probe.count_tokens(batch))


def parse(world: World) -> argparse.Namespace:
    """Parse and check the command line."""
    flags = Flags("sft", __doc__)
    flag, switch = flags.flag, flags.switch
    flag(
        "--data_path",
        nargs="+",
        default=["Dahoas/rm-static"],
        help="datasets: files, directories or names on the Hugging Face Hub",
    )
    flag(
        "--data_split",
        default="2,4,4",
        help="how the rows are divided between DeepSpeed-Chat's three steps; this recipe trains on the first share, "
        "so 1,0,0 uses all rows",
    )
    flag("--sft_only_data_path", nargs="*", default=[], help="more datasets, used whole whatever --data_split says")
    flag(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the prompt and answer columns, or the one column that holds chats (default: recognize the layout)",
    )
    flag(
        "--as_chat",
        action=argparse.BooleanOptionalAction,
        help="put plain prompts and answers through the chat template (default: only instructions, as Alpaca's)",
    )
    switch("--allow_lossy_template", help="go on when the chat template drops or garbles a part of a row")
    switch("--answers_only", help="leave prompts out of the loss")
    switch("--skip_malformed", help="skip and count malformed rows instead of failing")
    switch("--pack", help="pack several whole examples into each row of --max_seq_len tokens")
    flag("--max_seq_len", type=POSITIVE_INT, default=512, help="the most tokens in a sample")
    switch("--add_eot_token", help="add --eot_token to the vocabulary")
    flag("--eot_token", default="<|endoftext|>", help="the end-of-text token")
    flag("--seed", type=SEED, default=1234, help="the seed of the data's order and of new weights")

    flag("--model_name_or_path", required=True, help="a model on the Hub, or its directory")
    flag("--dropout", type=FRACTION, help="the dropout rate (default: the model's own)")
    flag(
        "--dtype",
        choices=("auto", *precision.TYPES),
        default="auto",
        help="the type to compute in; auto is bf16 on a GPU, fp16 on a GPU without bf16, and fp32 on a CPU",
    )
    switch("--gradient_checkpointing", help="recompute activations in the backward pass, to save memory")
    flags.directory("--output_dir", help="where to write the model, its checkpoints and metrics.jsonl")

    flag(
        "--per_device_train_batch_size", type=POSITIVE_INT, default=16, help="the samples in each rank's training batch"
    )
    flag(
        "--per_device_eval_batch_size",
        type=POSITIVE_INT,
        default=16,
        help="the samples in each rank's evaluation batch",
    )
    flag("--learning_rate", type=NON_NEGATIVE_FLOAT, default=1e-3, help="the peak learning rate")
    flag("--weight_decay", type=NON_NEGATIVE_FLOAT, default=0.0, help="AdamW's weight decay")
    flag("--num_train_epochs", type=POSITIVE_INT, help="(default: 1, or as many as --max_steps needs)")
    flag("--max_steps", type=POSITIVE_INT, help="stop after this many optimizer steps")
    flag("--gradient_accumulation_steps", type=POSITIVE_INT, default=1, help="the batches in each optimizer step")
    flag("--num_warmup_steps", type=NON_NEGATIVE_INT, default=0, help="the steps over which the learning rate rises")
    flag("--lr_scheduler_type", choices=SCHEDULES, default="cosine", help="how the learning rate decays")
    flag("--save_interval", type=POSITIVE_INT, default=500, help="steps between checkpoints")
    flag("--keep_checkpoints", type=POSITIVE_INT, default=2, help="how many checkpoints to keep")
    switch("--eval", default=True, help="evaluate at the start, and after each epoch")

    flag(
        "--zero_stage",
        type=int,
        choices=range(4),
        default=0,
        help="0 is DDP; 1 to 3 shard with FSDP2, or with ZeRO under --deepspeed",
    )
    switch("--offload", help="offload to CPU memory; no effect without a GPU")
    switch("--deepspeed", "--deepscale", help="use the DeepSpeed engine, if it is installed")
    flag("--lora_dim", type=NON_NEGATIVE_INT, default=0, help="the rank of the LoRA adapters; 0 trains without LoRA")
    flag("--lora_alpha", type=NON_NEGATIVE_FLOAT, default=1.0, help="adapters are scaled by this divided by --lora_dim")
    flag("--lora_module_name", default="decoder.layers.", help="adapt each linear layer whose name contains this text")
    switch("--only_optimize_lora", help="freeze everything but the adapters")
    flag("--lora_learning_rate", type=NON_NEGATIVE_FLOAT, default=5e-4, help="the learning rate of the LoRA weights")

    switch("--enable_tensorboard", help="write metrics for TensorBoard")
    flags.directory("--tensorboard_path", default="step1_tensorboard", help="the directory for TensorBoard's files")
    switch("--print_loss", help="print the loss at every step")
    switch("--compute_fp32_loss", help="no effect: the loss is always computed in fp32")
    flag("--data_output_path", help="no effect: tokens are cached in $MUSTER_CACHE")
    flag("--local_rank", type=int, help="no effect: the environment variable LOCAL_RANK is used")
    flag("--deepspeed_config", "--deepscale_config", help="not supported, as in DeepSpeed-Chat")
    args = flags.parse()
    if args.deepspeed_config:
        raise UsageError(
            "--deepspeed_config is not supported: the config is built from the other flags",
            hint="use --zero_stage and --dtype",
        )
    if args.columns and len(args.columns) > 2 and not layouts.names_instructions(args.columns):
        raise UsageError(
            "--columns takes two names: the prompt column and the answer column",
            hint="for chats, name their one column; for Alpaca's instruction, input and output, leave --columns out",
        )
    if "data_split" not in flags.given:
        world.notice("as in DeepSpeed-Chat, only a fifth of the rows are used; --data_split 1,0,0 uses all of them")
    if args.only_optimize_lora and not args.lora_dim:
        world.notice("--only_optimize_lora has no effect without --lora_dim")
        args.only_optimize_lora = False
    return args


if __name__ == "__main__":
    run(main)
