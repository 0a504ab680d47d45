"""The stages that `sft`, `reward` and `dpo` share, from DeepSpeed-Chat's flags: the data, the model and training."""

import argparse
import importlib.util
import math
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, get_scheduler

from muster import data, formatting
from muster.data.datasets.base import as_released
from muster.data.distributed import notice_on_rank_zero
from muster.errors import UsageError
from muster.recipes import common
from muster.recipes.flags import describe_dataset
from muster.training import lora, memory, precision, pretrained
from muster.training.backend import Adam, Backend, TorchBackend
from muster.training.config import Objective, TrainConfig, optional_path
from muster.training.distributed import World
from muster.training.loop import Training
from muster.training.parallel import Layout, Sharding
from muster.training.preferences import PairRows
from muster.training.pretrained import Pretrained

_SHARDING_BY_ZERO_STAGE: dict[int, Sharding] = {0: "replicated", 1: "gradients", 2: "gradients", 3: "full"}


class Model(NamedTuple):
    """The model to train."""

    source: Pretrained
    module: Any  # `source.model`, inside peft's wrapper if it has adapters
    identity: dict[str, Any]  # what a checkpoint must match


def load_tokenizer(args: argparse.Namespace) -> Any:
    """Load the model's tokenizer, and give it the tokens that training needs."""
    pretrained.check_output_differs(args.model_name_or_path, optional_path(args.output_dir))
    tokenizer = pretrained.load(AutoTokenizer, args.model_name_or_path)
    if args.add_eot_token:
        tokenizer.add_tokens([args.eot_token], special_tokens=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def read_datasets(args: argparse.Namespace, tokenizer: Any, **options: Any) -> tuple[Any, Any]:
    """Return the train and valid datasets of `prompt_datasets`."""
    train, valid = data.prompt_datasets(
        args.data_path,
        tokenizer,
        split=args.data_split,
        seed=args.seed,
        max_seq_len=args.max_seq_len,
        columns=args.columns,
        skip_malformed=args.skip_malformed,
        as_chat=args.as_chat,
        allow_lossy_template=args.allow_lossy_template,
        **options,
    )
    return train, valid


def read_pairs(args: argparse.Namespace, tokenizer: Any) -> tuple[PairRows, PairRows]:
    """Return the train and valid rows of preference pairs."""
    train, valid = read_datasets(args, tokenizer, phase=2)
    return PairRows(train, 2 * args.max_seq_len if args.pack else None), PairRows(valid)


def load_pretrained(args: argparse.Namespace, tokenizer: Any, kind: Any, new: str = "", **settings: Any) -> Pretrained:
    """Build the pretrained model on the meta device, with `settings` in its config and a row for every token."""
    model_config = pretrained.load_config(args.model_name_or_path, args.dropout)
    text_config = model_config.get_text_config()
    if args.max_seq_len > (limit := getattr(text_config, "max_position_embeddings", None) or math.inf):
        raise UsageError(
            f"--max_seq_len is {args.max_seq_len}, but this model accepts at most {limit} tokens",
            hint=f"use --max_seq_len {limit}",
        )
    for config in (model_config, text_config):
        config.update(settings)
    source = Pretrained(kind, args.model_name_or_path, model_config, args.seed, new)
    if len(tokenizer) > source.model.get_input_embeddings().num_embeddings:
        source.model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    return source


def build_model(args: argparse.Namespace, tokenizer: Any, source: Pretrained) -> Model:
    """Prepare a pretrained model for training, and add any LoRA adapters."""
    model = source.model
    identity: dict[str, Any] = source.identity | {"tokens": len(tokenizer)}
    pretrained.freeze_other_modalities(model)
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        notice_on_rank_zero(
            "warning: this recipe does not add the router's load-balancing loss that the config asks for"
        )
    if args.gradient_checkpointing:
        pretrained.recompute_activations(model)
    if args.lora_dim:
        only = args.only_optimize_lora
        model = lora.adapt(model, args.lora_module_name, args.lora_dim, args.lora_alpha, only_adapters=only)
        identity["LoRA"] = f"rank {args.lora_dim}, alpha {args.lora_alpha:g}, on {args.lora_module_name}"
        if only:
            identity["LoRA"] += ", alone"
    return Model(source, model, identity)


def layout_of(args: argparse.Namespace, *, offload: bool) -> Layout:
    """Return the sharding that `--zero_stage` stands for."""
    return Layout(_SHARDING_BY_ZERO_STAGE[args.zero_stage], offload=offload)


def build_backend(
    args: argparse.Namespace, model: Model, world: World, *, texts: int = 1, reference: bool = False
) -> Backend:
    """Check that the model fits, load it, and wrap it in DeepSpeed if that is asked for, or else in DDP or FSDP2.

    Each sample has `texts` texts. With `reference`, a frozen copy of the model needs room too.
    """

    def rates(name: str, parameter: Any) -> tuple[float, float]:
        rate = args.lora_learning_rate if "lora_" in name else args.learning_rate
        return rate, args.weight_decay if parameter.ndim > 1 else 0.0

    adam = Adam(rates, betas=(0.9, 0.95), clip=1.0)
    kind = precision.choose(args.dtype, world)
    if args.offload and not world.on_gpu:
        world.notice("--offload has no effect: everything is on the CPU already")
    layout = layout_of(args, offload=args.offload and world.on_gpu)
    tokens = args.per_device_train_batch_size * texts * args.max_seq_len
    setup = memory.Setup(
        layout.sharding, world.size, kind, tokens, args.gradient_checkpointing, layout.offload, reference=reference
    )
    memory.check(model.module, setup, _remedies(args, texts, world), world)
    common.speed_up(args, model.module, world)
    if args.deepspeed and importlib.util.find_spec("deepspeed"):
        from muster.training.backend_deepspeed import DeepSpeedBackend

        model.source.fill(model.module, torch.device("cpu"))
        return DeepSpeedBackend(model.module, adam, args.zero_stage, layout.offload, world, kind)
    if args.deepspeed:
        install = formatting.install("deepspeed")
        world.notice(f"DeepSpeed is not installed, so torch's DDP or FSDP2 is used instead; to use it, {install}")
    return TorchBackend(model.module, adam, layout, world, kind, model.source.fill)


def _remedies(args: argparse.Namespace, texts: int, world: World) -> dict[str, dict[str, Any]]:
    """Return the flags that save memory, each with what it changes in a `memory.Setup`."""
    batches = args.per_device_train_batch_size * args.gradient_accumulation_steps
    remedies: dict[str, dict[str, Any]] = {
        "--zero_stage 3": {"sharding": "full"},
        f"--per_device_train_batch_size 1 --gradient_accumulation_steps {batches}": {
            "tokens": texts * args.max_seq_len
        },
        "--gradient_checkpointing": {"recompute": True},
    }
    if world.on_gpu:
        remedies["--offload"] = {"offload": True}
    if not args.only_optimize_lora:
        adapters = "" if args.lora_dim else "--lora_dim 16 --lora_module_name . "
        remedies[f"{adapters}--only_optimize_lora"] = {"only_lora": True}
    return remedies


def start_training(
    args: argparse.Namespace, model: Model, backend: Backend, objective: Objective, rows: Any, world: World
) -> Training:
    """Return the training run on `rows`, resumed from a checkpoint if there is one."""
    config = TrainConfig(
        rows,
        micro_batch=args.per_device_train_batch_size,
        global_batch=args.per_device_train_batch_size * args.gradient_accumulation_steps * world.size,
        seed=args.seed,
        peak_lr=args.lora_learning_rate if args.only_optimize_lora else args.learning_rate,
        schedule=lambda training: _schedule(args, training.step, training.total),
        epochs=args.num_train_epochs or (None if args.max_steps else 1),
        steps=args.max_steps,
        batch_follows_ranks=True,
    )

    def about(dataset: Any) -> dict[str, Any] | None:
        flags = [name for name in ("max_seq_len", "pack", "answers_only") if name in args]
        return None if dataset is None else describe_dataset(args, dataset, *flags)

    checkpointing = common.checkpointing(
        args,
        optional_path(args.output_dir),
        model.identity,
        about(rows),
        tensorboard=optional_path(args.tensorboard_path) if args.enable_tensorboard else None,
        log_interval=1 if args.print_loss else None,
        released_data=lambda: about(as_released(rows)),
    )
    return Training(backend, objective, config, checkpointing, world)


def _schedule(args: argparse.Namespace, step: int, total: int) -> float:
    """Return the learning-rate multiplier of transformers' scheduler at a step, without keeping any state."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=max(args.learning_rate, 1e-6))
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, args.num_warmup_steps, total)
    return float(scheduler.lr_lambdas[0](step))


def train_on_pairs(args: argparse.Namespace, training: Training, valid: PairRows, world: World) -> None:
    """Train to the end, and evaluate when DeepSpeed-Chat's step 2 does."""
    samples = min(len(valid), args.eval_iters * args.per_device_eval_batch_size * world.size)
    for step in training.steps():
        is_due = training.between_epochs or (args.eval_interval and step % args.eval_interval == 0)
        if is_due and args.eval and samples:
            means = training.evaluate(valid, args.per_device_eval_batch_size, samples=samples)
            training.reporter.evaluation(step, "valid", **means)
    training.reporter.close()


def sample_of(dataset: Any) -> range:
    """Return the indices of about a hundred rows, from all over a dataset."""
    return range(0, len(dataset), len(dataset) // 100 + 1)


def stop_where_answers_end(model: Model, tokenizer: Any, answers: list[list[int]], world: World) -> None:
    """Make generation stop at the special token that ends some sample answers. A base model's config may lack it."""
    special, config = tokenizer.added_tokens_decoder, model.source.model.generation_config
    known = config.eos_token_id
    stops = [] if known is None else [known] if isinstance(known, int) else list(known)
    ends = []
    for ids in answers:
        # A template may write a line break after the token.
        visible = [token for token in ids[-4:] if tokenizer.decode([token]).strip()]
        ends += [token for token in visible[-1:] if token in special]
    for token in sorted(set(ends) - set(stops)):
        if ends.count(token) * 2 > len(ends):  # one that ends only a few answers is where they were truncated
            config.eos_token_id = [*stops, token]
            world.notice(f"the exported model also stops at {special[token].content}, which ends its answers")


def save_result(args: argparse.Namespace, model: Model, backend: Backend, tokenizer: Any, world: World) -> None:
    """Export the trained model and its tokenizer. With LoRA, that is both the merged model and the adapter."""
    output = optional_path(args.output_dir)
    if output and args.lora_dim and not args.only_optimize_lora:
        world.notice("layers without an adapter were trained too, so use the merged model and not adapter/")
    common.save_result(args, model.source, model.module, backend, tokenizer, output, world)
