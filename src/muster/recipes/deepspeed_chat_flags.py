"""The command line that DeepSpeed-Chat's steps share, for `sft`, `reward` and `dpo`, and `--preset`."""

import argparse
from typing import Any

from muster.data.datasets.prompts import layouts
from muster.errors import UsageError
from muster.recipes import common
from muster.recipes.flags import FRACTION, NON_NEGATIVE_FLOAT, NON_NEGATIVE_INT, POSITIVE_INT, SEED, Flags
from muster.training import precision
from muster.training.distributed import World

SCHEDULES = ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup")
_ALL_ROWS = {1: "1,0,0", 2: "0,1,0"}  # the --data_split that gives a step every row
# A flag that is given overrides its entry. The preset also chooses all rows, and scales adapters by 2.
_CHAT_PRESET = {"as_chat": True, "pack": True, "lora_dim": 16, "lora_module_name": ".", "only_optimize_lora": True}


def create(recipe: str, description: str | None, step: int, *, rate: float, lora_rate: float = 5e-4) -> Flags:
    """Return a parser with the shared flags, for DeepSpeed-Chat's step 1 or 2, with those default learning rates."""
    flags = Flags(recipe, description)
    flags.flag(
        "--preset",
        choices=["chat"],
        help="chat uses all rows, the chat template, loss on answers only, packing, and LoRA of rank 16 and scale 2 on "
        "every linear layer; other flags override it",
    )
    _add_data_flags(flags, step)
    _add_model_flags(flags)
    _add_optimizer_flags(flags, rate, lora_rate)
    _add_run_flags(flags, step)
    common.add_flags(flags)
    return flags


def _add_data_flags(flags: Flags, step: int) -> None:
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
        help="how the rows are divided between DeepSpeed-Chat's three steps; this recipe trains on the "
        f"{'first' if step == 1 else 'second'} share, so {_ALL_ROWS[step]} uses all rows",
    )
    names = (
        "prompt and answer columns, or the one column that holds chats"
        if step == 1
        else "prompt, chosen and rejected columns"
    )
    flag("--columns", nargs="+", metavar="NAME", help=f"the {names} (default: recognize the layout)")
    flag(
        "--as_chat",
        action=argparse.BooleanOptionalAction,
        help="put plain prompts and answers through the chat template (default: only instructions, as Alpaca's)",
    )
    switch("--allow_lossy_template", help="go on when the chat template drops or garbles a part of a row")
    switch("--skip_malformed", help="skip and count malformed rows instead of failing")
    packed = "examples into each row of" if step == 1 else "pairs into each row of twice"
    switch("--pack", negatable=True, help=f"pack several whole {packed} --max_seq_len tokens")
    flag("--max_seq_len", type=POSITIVE_INT, default=512, help="the most tokens in a sample")
    switch("--add_eot_token", help="add --eot_token to the vocabulary")
    flag("--eot_token", default="<|endoftext|>", help="the end-of-text token")
    flag("--seed", type=SEED, default=1234, help="the seed of the data's order and of new weights")


def _add_model_flags(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    flag("--model_name_or_path", required=True, help="a model on the Hub, or its directory")
    flag("--dropout", type=FRACTION, help="the dropout rate (default: the model's own, and 0 for dpo)")
    flag(
        "--dtype",
        choices=("auto", *precision.TYPES),
        default="auto",
        help="the type to compute in; auto is bf16 on a GPU, fp16 on a GPU without bf16, and fp32 on a CPU",
    )
    switch("--gradient_checkpointing", help="recompute activations in the backward pass, to save memory")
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
    switch("--only_optimize_lora", negatable=True, help="freeze everything but the adapters")


def _add_optimizer_flags(flags: Flags, rate: float, lora_rate: float) -> None:
    flag = flags.flag
    flag(
        "--per_device_train_batch_size", type=POSITIVE_INT, default=16, help="the samples in each rank's training batch"
    )
    flag(
        "--per_device_eval_batch_size",
        type=POSITIVE_INT,
        default=16,
        help="the samples in each rank's evaluation batch",
    )
    flag("--learning_rate", type=NON_NEGATIVE_FLOAT, default=rate, help="the peak learning rate")
    flag("--weight_decay", type=NON_NEGATIVE_FLOAT, default=0.0, help="AdamW's weight decay")
    flag("--num_train_epochs", type=POSITIVE_INT, help="(default: 1, or as many as --max_steps needs)")
    flag("--max_steps", type=POSITIVE_INT, help="stop after this many optimizer steps")
    flag("--gradient_accumulation_steps", type=POSITIVE_INT, default=1, help="the batches in each optimizer step")
    flag("--num_warmup_steps", type=NON_NEGATIVE_INT, default=0, help="the steps over which the learning rate rises")
    flag("--lr_scheduler_type", choices=SCHEDULES, default="cosine", help="how the learning rate decays")
    flag(
        "--lora_learning_rate", type=NON_NEGATIVE_FLOAT, default=lora_rate, help="the learning rate of the LoRA weights"
    )


def _add_run_flags(flags: Flags, step: int) -> None:
    flag, switch = flags.flag, flags.switch
    flags.directory("--output_dir", help="where to write the model, its checkpoints and metrics.jsonl")
    switch("--eval", default=True, help="evaluate at the start, and after each epoch")
    if step == 2:
        flag("--eval_interval", type=NON_NEGATIVE_INT, default=0, help="also evaluate after every this many steps")
        flag("--eval_iters", type=POSITIVE_INT, default=100, help="the most batches in an evaluation")
    switch("--enable_tensorboard", help="write metrics for TensorBoard")
    flags.directory(
        "--tensorboard_path", default=f"step{step}_tensorboard", help="the directory for TensorBoard's files"
    )
    switch("--print_loss", help="print the loss at every step")
    switch("--compute_fp32_loss", help="no effect: the loss is always computed in fp32")
    flag("--data_output_path", help="no effect: tokens are cached in $MUSTER_CACHE")
    flag("--local_rank", type=int, help="no effect: the environment variable LOCAL_RANK is used")
    flag("--deepspeed_config", "--deepscale_config", help="not supported, as in DeepSpeed-Chat")


def parse(flags: Flags, step: int, world: World) -> argparse.Namespace:
    """Parse and check the command line."""
    args = flags.parse()
    if args.preset:
        _apply_chat_preset(args, flags.given, step)
    elif "data_split" not in flags.given:
        share = "a fifth" if step == 1 else "two fifths"
        world.notice(
            f"as in DeepSpeed-Chat, only {share} of the rows are used; --data_split {_ALL_ROWS[step]} uses all of them"
        )
    if args.deepspeed_config:
        raise UsageError(
            "--deepspeed_config is not supported: the config is built from the other flags",
            hint="use --zero_stage and --dtype",
        )
    if step == 1 and args.columns and len(args.columns) > 2 and not layouts.names_instructions(args.columns):
        raise UsageError(
            "--columns takes two names: the prompt column and the answer column",
            hint="for chats, name their one column; for Alpaca's instruction, input and output, leave --columns out",
        )
    if args.only_optimize_lora and not args.lora_dim:
        if "only_optimize_lora" in flags.given:
            world.notice("--only_optimize_lora has no effect without --lora_dim")
        args.only_optimize_lora = False
    args.settings = flags.settings(args)
    return args


def _apply_chat_preset(args: argparse.Namespace, given: set[str], step: int) -> None:
    preset: dict[str, Any] = _CHAT_PRESET | {"data_split": _ALL_ROWS[step]}
    preset["lora_alpha"] = 2.0 * (args.lora_dim if "lora_dim" in given else preset["lora_dim"])
    if step == 1:
        # DeepSpeed-Chat's rates are too high for adapters of this scale, and for whole models of today's sizes.
        preset |= {"answers_only": True, "lora_learning_rate": 2e-4, "learning_rate": 2e-5}
    vars(args).update({name: value for name, value in preset.items() if name not in given})
