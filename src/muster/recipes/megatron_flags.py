"""Megatron's command line, for `pretrain`: what is followed, what only tunes speed, and what is refused."""

import argparse
import os
from pathlib import Path

from muster.errors import UsageError
from muster.recipes.flags import AMOUNT, COUNT, NATURAL, SEED, SHARE, Flags, number
from muster.training.config import folder_of
from muster.training.distributed import World

MEGATRON_ITSELF = "run Megatron itself under Muster: muster torchrun --megatron-helpers ... pretrain_gpt.py ..."

# These change how fast Megatron runs, or what it logs, and not what it learns.
_IDLE_SWITCHES = """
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
_IDLE_VALUES = """
    attention-backend ckpt-format data-cache-path distributed-backend distributed-timeout-minutes local-rank
    manual-gc-interval moe-token-dispatcher-type num-dataset-builder-threads num-workers recompute-method
    recompute-num-layers tensorboard-log-interval tensorboard-queue-size timing-log-level transformer-impl
    wandb-exp-name wandb-project wandb-save-dir cross-entropy-fusion-impl ddp-bucket-size empty-unused-memory-level
    profile-step-end profile-step-start
"""
# Taken only at the value that turns them off.
_ONLY = {
    "pipeline-model-parallel-size": "1",
    "context-parallel-size": "1",
    "optimizer": "adam",
    "dataloader-type": "single",
    "rotary-percent": "1.0",
}


def parse(description: str | None, world: World) -> argparse.Namespace:
    flags = Flags("pretrain", description)
    flags.epilog = f"for what is not listed in --help, {MEGATRON_ITSELF}"
    for group in (_shape, _optimisation, _data, _running):
        group(flags)
    for name in _IDLE_SWITCHES.split():
        flags.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    for name in (*_IDLE_VALUES.split(), *_ONLY):
        flags.add_argument(f"--{name}", help=argparse.SUPPRESS)
    args = flags.parse()
    for name, only in _ONLY.items():
        if (value := getattr(args, name.replace("-", "_"))) not in (None, only, only.removesuffix(".0")):
            raise UsageError(f"--{name} {value} is not supported", hint=MEGATRON_ITSELF)
    idle = [name for name in (_IDLE_SWITCHES + _IDLE_VALUES).split() if name.replace("-", "_") in flags.given]
    if idle := [f"--{name}" for name in idle if name != "local-rank"]:
        world.notice(f"these only tune Megatron's speed or its logs, and have no effect here: {' '.join(idle)}")
    _settle(args)
    return args


def _shape(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    for name in ("--num-layers", "--hidden-size", "--num-attention-heads", "--seq-length"):
        flag(name, type=COUNT, required=True)
    flag("--ffn-hidden-size", type=COUNT)
    flag("--kv-channels", type=COUNT)
    switch("--group-query-attention")
    flag("--num-query-groups", type=COUNT, default=1)
    flag("--max-position-embeddings", type=COUNT)
    flag("--position-embedding-type", choices=("learned_absolute", "rope"))
    switch("--use-rotary-position-embeddings")
    switch("--no-position-embedding")
    flag("--rotary-base", type=AMOUNT, default=10000)
    flag("--normalization", choices=("LayerNorm", "RMSNorm"))
    flag("--norm-epsilon", type=AMOUNT, default=1e-5)
    switch("--swiglu")
    switch("--disable-bias-linear")
    switch("--untie-embeddings-and-output-weights")
    flag("--make-vocab-size-divisible-by", type=COUNT, default=128)
    flag("--init-method-std", type=AMOUNT, default=0.02)
    flag("--attention-dropout", type=SHARE, default=0.1)
    flag("--hidden-dropout", type=SHARE, help="(0.1; Llama and Mixtral have none)")
    flag("--num-experts", type=COUNT)
    flag("--moe-router-topk", type=COUNT, default=2)
    flag("--moe-ffn-hidden-size", type=COUNT)
    flag("--moe-router-load-balancing-type", choices=("aux_loss", "none"), default="aux_loss")
    flag("--moe-aux-loss-coeff", type=AMOUNT, default=0.0)


def _optimisation(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    flag("--micro-batch-size", type=COUNT, required=True)
    flag("--global-batch-size", type=COUNT, help="(the micro-batch on each data-parallel rank)")
    flag("--train-iters", type=COUNT)
    flag("--train-samples", type=COUNT)
    flag("--lr", type=AMOUNT, required=True)
    flag("--min-lr", type=AMOUNT, default=0.0)
    flag("--lr-decay-style", choices=("constant", "linear", "cosine", "inverse-square-root"), default="linear")
    for name in ("--lr-decay-iters", "--lr-decay-samples"):
        flag(name, type=COUNT)
    for name in ("--lr-warmup-iters", "--lr-warmup-samples"):
        flag(name, type=NATURAL)
    flag("--lr-warmup-fraction", type=SHARE)
    flag("--lr-warmup-init", type=AMOUNT, default=0.0)
    flag("--weight-decay", type=AMOUNT, default=0.01)
    flag("--clip-grad", type=AMOUNT, default=1.0)
    flag("--adam-beta1", type=SHARE, default=0.9)
    flag("--adam-beta2", type=SHARE, default=0.999)
    flag("--adam-eps", type=AMOUNT, default=1e-8)
    switch("--bf16")
    switch("--fp16")
    switch("--calculate-per-token-loss", help="no effect: it always is")
    flag("--initial-loss-scale", type=number(float, 1), default=2.0**32)
    flag("--loss-scale-window", type=COUNT, default=1000)
    switch("--recompute-activations")
    flag("--recompute-granularity", choices=("full", "selective"))
    flag("--seed", type=SEED, default=1234)


def _data(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    for name in ("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path"):
        flag(name, nargs="+", metavar="[WEIGHT] PREFIX")
    flag("--data-args-path", metavar="FILE", help="holds what --data-path would")
    flag("--split", default="969,30,1")
    switch("--eod-mask-loss")
    switch("--reset-position-ids")
    switch("--reset-attention-mask")
    flag("--tokenizer-type", help="(that which the corpus was prepared with)")
    flag("--tokenizer-model")
    flag("--vocab-file")
    flag("--merge-file")
    flag("--vocab-size", type=COUNT)


def _running(flags: Flags) -> None:
    flag, switch = flags.flag, flags.switch
    flag("--tensor-model-parallel-size", type=COUNT, default=1)
    flag("--expert-model-parallel-size", type=COUNT, default=1)
    flags.folder("--save", metavar="FOLDER", help="for the model, its checkpoints and metrics.jsonl")
    flags.folder("--load", metavar="FOLDER", help="a checkpoint to start from, while --save has none")
    switch("--finetune", help="take only the weights from --load")
    switch("--no-load-optim", help="only with --finetune, which implies it")
    switch("--no-load-rng", help="no effect: each step seeds its own")
    flag("--save-interval", type=COUNT, default=1000)
    flag("--keep-checkpoints", type=COUNT, default=2)
    flag("--exit-interval", type=COUNT, help="save and exit at a multiple of this step")
    flag("--eval-interval", type=COUNT, default=1000)
    flag("--eval-iters", type=NATURAL, default=100)
    flag("--log-interval", type=COUNT)
    flags.folder("--tensorboard-dir")


def _settle(args: argparse.Namespace) -> None:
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
        raise UsageError("--reset-attention-mask and --reset-position-ids work only together", hint=MEGATRON_ITSELF)
    if args.min_lr > args.lr:
        raise UsageError(f"--min-lr {args.min_lr} is above --lr {args.lr}")
    if max(args.adam_beta1, args.adam_beta2) == 1:
        raise UsageError("--adam-beta1 and --adam-beta2 must be below 1")
    if args.finetune and not args.load:
        raise UsageError("--finetune takes the weights of --load, which is not given")
    for folder in map(folder_of, (args.load, args.save)):
        if folder and os.path.exists(folder / "latest_checkpointed_iteration.txt"):
            hint = f"name another folder; or, to go on from it, {MEGATRON_ITSELF}"
            raise UsageError(f"{folder} holds Megatron's own checkpoints, which this recipe cannot read", hint=hint)
