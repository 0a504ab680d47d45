"""Megatron's command line, for `pretrain`: the flags that are supported, those that are ignored, and their checks."""

import argparse
import os
from pathlib import Path

from muster.errors import UsageError
from muster.recipes import common
from muster.recipes.flags import FRACTION, NON_NEGATIVE_FLOAT, NON_NEGATIVE_INT, POSITIVE_INT, SEED, Flags, number
from muster.training.config import optional_path
from muster.training.distributed import World

RUN_MEGATRON_HINT = "run Megatron itself under Muster: muster torchrun --megatron-helpers ... pretrain_gpt.py ..."

# These change how fast Megatron runs, or what it logs, and not what it learns.
_IGNORED_SWITCHES = """
    accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32 async-save auto-detect-ckpt-format
    cross-entropy-loss-fusion log-memory-to-tensorboard log-num-zeros-in-grad log-params-norm log-progress
    log-throughput log-timers-to-tensorboard log-validation-ppl-to-tensorboard log-world-size-to-tensorboard manual-gc
    moe-grouped-gemm moe-per-layer-logging moe-permute-fusion no-async-tensor-model-parallel-allreduce
    no-bias-dropout-fusion no-bias-gelu-fusion no-bias-swiglu-fusion no-create-attention-mask-in-dataloader
    no-gradient-accumulation-fusion no-masked-softmax-fusion no-mmap-bin-files no-persist-layer-norm no-rope-fusion
    overlap-grad-reduce overlap-param-gather sequence-parallel tp-comm-overlap use-cpu-initialization
    use-distributed-optimizer use-flash-attn use-mcore-models use-torch-fsdp2 exit-signal-handler legacy-tokenizer
    log-straggler moe-layer-recompute moe-router-fusion no-barrier-with-level-1-timing no-one-logger profile
"""
_IGNORED_OPTIONS = """
    attention-backend ckpt-format data-cache-path distributed-backend distributed-timeout-minutes local-rank
    manual-gc-interval moe-token-dispatcher-type num-dataset-builder-threads num-workers recompute-method
    recompute-num-layers tensorboard-log-interval tensorboard-queue-size timing-log-level transformer-impl
    wandb-exp-name wandb-project wandb-save-dir cross-entropy-fusion-impl ddp-bucket-size empty-unused-memory-level
    profile-step-end profile-step-start
"""
# These are accepted only with the value that turns the feature off.
_FIXED_VALUES = {
    "pipeline-model-parallel-size": "1",
    "context-parallel-size": "1",
    "optimizer": "adam",
    "dataloader-type": "single",
    "rotary-percent": "1.0",
}


def parse(description: str | None, world: World) -> argparse.Namespace:
    """Parse and check the command line, and tell the user which flags are ignored."""
    flags = Flags("pretrain", description)
    flags.epilog = f"for what is not listed in --help, {RUN_MEGATRON_HINT}"
    for group in (_add_model_flags, _add_optimizer_flags, _add_data_flags, _add_run_flags):
        group(flags)
    for name in _IGNORED_SWITCHES.split():
        flags.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    for name in (*_IGNORED_OPTIONS.split(), *_FIXED_VALUES):
        flags.add_argument(f"--{name}", help=argparse.SUPPRESS)
    args = flags.parse()
    for name, only in _FIXED_VALUES.items():
        if (value := getattr(args, name.replace("-", "_"))) not in (None, only, only.removesuffix(".0")):
            raise UsageError(f"--{name} {value} is not supported", hint=RUN_MEGATRON_HINT)
    ignored = [name for name in (_IGNORED_SWITCHES + _IGNORED_OPTIONS).split() if name.replace("-", "_") in flags.given]
    if ignored := [f"--{name}" for name in ignored if name != "local-rank"]:
        world.notice(f"these only tune Megatron's speed or its logs, and have no effect here: {' '.join(ignored)}")
    _validate(args)
    args.settings = flags.settings(args)
    return args


def _add_model_flags(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    for name in ("--num-layers", "--hidden-size", "--num-attention-heads", "--seq-length"):
        flag(name, type=POSITIVE_INT, required=True)
    flag("--ffn-hidden-size", type=POSITIVE_INT)
    flag("--kv-channels", type=POSITIVE_INT)
    switch("--group-query-attention")
    flag("--num-query-groups", type=POSITIVE_INT, default=1)
    flag("--max-position-embeddings", type=POSITIVE_INT)
    flag("--position-embedding-type", choices=("learned_absolute", "rope"))
    switch("--use-rotary-position-embeddings")
    switch("--no-position-embedding")
    flag("--rotary-base", type=NON_NEGATIVE_FLOAT, default=10000)
    flag("--normalization", choices=("LayerNorm", "RMSNorm"))
    flag("--norm-epsilon", type=NON_NEGATIVE_FLOAT, default=1e-5)
    switch("--swiglu")
    switch("--disable-bias-linear")
    switch("--untie-embeddings-and-output-weights")
    flag("--make-vocab-size-divisible-by", type=POSITIVE_INT, default=128)
    flag("--init-method-std", type=NON_NEGATIVE_FLOAT, default=0.02)
    flag("--attention-dropout", type=FRACTION, default=0.1)
    flag("--hidden-dropout", type=FRACTION, help="(default: 0.1; Llama and Mixtral have no hidden dropout)")
    flag("--num-experts", type=POSITIVE_INT)
    flag("--moe-router-topk", type=POSITIVE_INT, default=2)
    flag("--moe-ffn-hidden-size", type=POSITIVE_INT)
    flag("--moe-router-load-balancing-type", choices=("aux_loss", "none"), default="aux_loss")
    flag("--moe-aux-loss-coeff", type=NON_NEGATIVE_FLOAT, default=0.0)


def _add_optimizer_flags(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    flag("--micro-batch-size", type=POSITIVE_INT, required=True)
    flag(
        "--global-batch-size",
        type=POSITIVE_INT,
        help="(default: --micro-batch-size times the number of data-parallel ranks)",
    )
    flag("--train-iters", type=POSITIVE_INT)
    flag("--train-samples", type=POSITIVE_INT)
    flag("--lr", type=NON_NEGATIVE_FLOAT, required=True)
    flag("--min-lr", type=NON_NEGATIVE_FLOAT, default=0.0)
    flag("--lr-decay-style", choices=("constant", "linear", "cosine", "inverse-square-root"), default="linear")
    for name in ("--lr-decay-iters", "--lr-decay-samples"):
        flag(name, type=POSITIVE_INT)
    for name in ("--lr-warmup-iters", "--lr-warmup-samples"):
        flag(name, type=NON_NEGATIVE_INT)
    flag("--lr-warmup-fraction", type=FRACTION)
    flag("--lr-warmup-init", type=NON_NEGATIVE_FLOAT, default=0.0)
    flag("--weight-decay", type=NON_NEGATIVE_FLOAT, default=0.01)
    flag("--clip-grad", type=NON_NEGATIVE_FLOAT, default=1.0)
    flag("--adam-beta1", type=FRACTION, default=0.9)
    flag("--adam-beta2", type=FRACTION, default=0.999)
    flag("--adam-eps", type=NON_NEGATIVE_FLOAT, default=1e-8)
    switch("--bf16")
    switch("--fp16")
    switch("--calculate-per-token-loss", help="no effect: the loss is always averaged per token")
    flag("--initial-loss-scale", type=number(float, 1), default=2.0**32)
    flag("--loss-scale-window", type=POSITIVE_INT, default=1000)
    switch("--recompute-activations")
    flag("--recompute-granularity", choices=("full", "selective"))
    flag("--seed", type=SEED, default=1234)


def _add_data_flags(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    for name in ("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path"):
        flag(name, nargs="+", metavar="[WEIGHT] PREFIX")
    text = "shuffle this many tokens at a time, and not all as Megatron does, to read a URL through a small cache"
    flag("--shuffle-window", type=POSITIVE_INT, metavar="TOKENS", help=text)
    flag("--data-args-path", metavar="FILE", help="a file that holds the value of --data-path")
    flag("--split", default="969,30,1")
    switch("--allow-mixed-tokenizers", help="read corpora whose ids mean different tokens instead of failing")
    switch("--eod-mask-loss")
    switch("--reset-position-ids")
    switch("--reset-attention-mask")
    flag("--tokenizer-type", help="(default: the tokenizer that the corpus was prepared with)")
    flag("--tokenizer-model")
    flag("--vocab-file")
    flag("--merge-file")
    flag("--vocab-size", type=POSITIVE_INT)


def _add_run_flags(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    flag("--tensor-model-parallel-size", type=POSITIVE_INT, default=1)
    flag("--expert-model-parallel-size", type=POSITIVE_INT, default=1)
    flags.directory("--save", metavar="DIR", help="where to write the model, its checkpoints and metrics.jsonl")
    flags.directory(
        "--load", metavar="DIR", help="an earlier job's --save to start from, if --save has no checkpoint yet"
    )
    switch("--finetune", help="take only the weights from --load")
    switch("--no-load-optim", help="no effect: use --finetune to load only the weights")
    switch("--no-load-rng", help="no effect: the random generator is seeded at every step")
    common.add_flags(flags, pretraining=True)
    flag(
        "--exit-interval", type=POSITIVE_INT, help="save a checkpoint and exit at the next multiple of this many steps"
    )
    flag("--eval-interval", type=POSITIVE_INT, default=1000)
    flag("--eval-iters", type=NON_NEGATIVE_INT, default=100)
    flag("--log-interval", type=POSITIVE_INT)
    flags.directory("--tensorboard-dir")


def _validate(args: argparse.Namespace) -> None:
    if (args.train_iters is None) == (args.train_samples is None):
        raise UsageError("give either --train-iters or --train-samples")
    if args.bf16 and args.fp16:
        raise UsageError("--bf16 and --fp16 cannot be used together")
    if args.data_args_path:
        try:
            args.data_path = Path(args.data_args_path).read_text("utf-8-sig").split()
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read --data-args-path {args.data_args_path}: {error}") from None
    if bool(args.data_path) == bool(args.train_data_path):
        hint = "`muster data prepare` makes a corpus, and prints its prefix"
        raise UsageError("name the corpus with either --data-path or --train-data-path", hint=hint)
    if args.reset_attention_mask != args.reset_position_ids:
        raise UsageError(
            "--reset-attention-mask and --reset-position-ids must be used together", hint=RUN_MEGATRON_HINT
        )
    if args.min_lr > args.lr:
        raise UsageError(f"--min-lr {args.min_lr} is above --lr {args.lr}")
    if max(args.adam_beta1, args.adam_beta2) == 1:
        raise UsageError("--adam-beta1 and --adam-beta2 must be below 1")
    if args.finetune and not args.load:
        raise UsageError("--finetune needs --load, to take the weights from")
    for directory in map(optional_path, (args.load, args.save)):
        if directory and os.path.exists(directory / "latest_checkpointed_iteration.txt"):
            hint = f"name another directory; or, to resume from those checkpoints, {RUN_MEGATRON_HINT}"
            raise UsageError(f"{directory} holds Megatron's own checkpoints, which this recipe cannot read", hint=hint)
