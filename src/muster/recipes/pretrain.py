"""Pretrain a GPT, Llama or Mixtral model, with Megatron's flags and Megatron's samples in its order.

    muster data prepare web.jsonl --tokenizer openai-community/gpt2 --append-eod --output-prefix web
    muster run -n 2 -m muster.recipes.pretrain --data-path web_text_document --save out --num-layers 4 \\
        --hidden-size 128 --num-attention-heads 4 --seq-length 128 --micro-batch-size 4 --train-iters 200 --lr 1e-3

Flags without a description mean what they do in Megatron.
The same command resumes from the newest checkpoint in --save.
"""

import argparse
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM  # noqa: F401  (imported here so that a warm start loads it once)

from muster import data
from muster.data.datasets.megatron import builder, indices, vocabularies
from muster.data.tokenizers import encoders, spec
from muster.errors import UsageError
from muster.recipes import common, megatron_flags, megatron_models
from muster.training import attention, export, flops, losses, memory, precision, pretrained
from muster.training.backend import Adam, TorchBackend
from muster.training.config import Batch, Loss, Objective, TrainConfig, optional_path
from muster.training.distributed import World, run
from muster.training.loop import Training
from muster.training.parallel import Layout
from muster.training.resume import global_batch_on_resume


def main(world: World) -> None:
    """Train the model that the command line describes, and export it."""
    args = megatron_flags.parse(__doc__, world)
    output = optional_path(args.save)

    prefixes, shares = builder.read_blend(args.data_path or args.train_data_path)
    corpora = [data.open(each) for each in prefixes]
    tokenizer, vocabulary, eod = find_tokenizer(args, corpora, world)
    model_config = megatron_models.configure(args, vocabulary, eod, world)
    layout = megatron_models.layout(args, model_config, world.size)
    ranks, sources = world.size // layout.tensor, [output, None if args.finetune else optional_path(args.load)]
    # The order of the samples depends on how many are requested, so keep that number when resuming on other ranks.
    batch_size = args.global_batch_size or global_batch_on_resume(sources, args.micro_batch_size, ranks)
    steps = args.train_iters or max(args.train_samples // batch_size, 1)
    train, valid, test = build_datasets(args, corpora, steps, batch_size, eod, world)

    world.join()
    model = megatron_models.empty_model(model_config)
    if args.recompute_activations or args.recompute_granularity:
        pretrained.recompute_activations(model)
    backend = build_backend(args, model, layout, world)
    objective = build_objective(args, model, vocabulary, backend, world)
    config = TrainConfig(
        train,
        micro_batch=args.micro_batch_size,
        global_batch=args.global_batch_size or args.micro_batch_size * ranks,
        seed=args.seed,
        peak_lr=args.lr,
        schedule=lambda training: learning_rate(args, training.step, steps, batch_size) / (args.lr or 1),
        steps=steps,
        shuffle=False,
        tensor_parallel_size=layout.tensor,
        batch_follows_ranks=args.global_batch_size is None,
        dataset_batch=batch_size,
    )
    checkpointing = common.checkpointing(
        args,
        output,
        describe(model_config),
        describe_data(args, corpora, shares),
        source=optional_path(args.load),
        weights_only=args.finetune,
        tensorboard=optional_path(args.tensorboard_dir),
        log_interval=args.log_interval,
    )
    training = Training(backend, objective, config, checkpointing, world)
    if args.no_load_optim and training.step:
        world.notice("--no-load-optim has no effect when a run resumes; --finetune takes only the weights of --load")

    train_and_evaluate(args, training, valid, test, steps, batch_size)
    training.reporter.close()

    if output is None:
        world.notice("nothing was saved, since there is no --save")
    else:
        dtype = precision.TYPES[args.export_dtype]
        export.save(
            model, backend, None, dtype, output, world, lambda directory: export_tokenizer(tokenizer, directory)
        )
        world.say(f"saved the model to {output}")


def build_objective(
    args: argparse.Namespace, model: Any, vocabulary: int, backend: TorchBackend, world: World
) -> Objective:
    """Return the language-modeling loss, with the load-balancing loss of a mixture of experts if it is asked for."""
    head = model.get_output_embeddings()
    if args.reset_attention_mask:
        packed_inputs = attention.Probe(model, head, backend, world).choose(args.seq_length)
    balance = args.moe_aux_loss_coeff if args.num_experts and args.moe_router_load_balancing_type != "none" else 0
    router_logits: list[Any] = []  # of each layer, in the current forward pass
    if balance:
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, result: router_logits.append(result[0]))

    def targets(batch: Batch) -> Any:
        highest = int(torch.maximum(batch["tokens"].max(), batch["labels"].max()))
        if highest >= model.config.vocab_size:
            raise UsageError(
                f"the corpus has the token id {highest}, but the vocabulary has only {vocabulary} tokens",
                hint="name the tokenizer that the corpus was prepared with",
            )
        return batch["labels"].masked_fill(batch["loss_mask"] == 0, losses.IGNORED)  # the labels are already shifted

    def count(batch: Batch) -> int:
        return losses.count_labels(targets(batch))

    def loss(wrapped: Any, batch: Batch) -> Loss:
        inputs = {"input_ids": batch["tokens"]}
        if args.reset_attention_mask:
            inputs = packed_inputs(batch["tokens"], batch["position_ids"])
        router_logits.clear()
        summed = losses.cross_entropy(wrapped, head, targets(batch), world, **inputs).sum()
        if not balance:
            return Loss(summed)
        return Loss(summed, balance * sum(imbalance(logits, args.moe_router_topk) for logits in router_logits))

    return Objective(loss, count, lambda batch: batch["tokens"].numel(), flops_per_token=flops.per_token(model))


def build_backend(args: argparse.Namespace, model: Any, layout: Layout, world: World) -> TorchBackend:
    """Check that the model fits, shard and initialize it, and create its optimizer."""
    kind = precision.choose("bf16" if args.bf16 else "fp16" if args.fp16 else "fp32", world)
    adam = Adam(
        rates=lambda _, parameter: (args.lr, args.weight_decay if parameter.ndim > 1 else 0.0),
        betas=(args.adam_beta1, args.adam_beta2),
        epsilon=args.adam_eps,
        clip=args.clip_grad,
    )
    scale = precision.LossScale(enabled=kind == "fp16", initial=args.initial_loss_scale, window=args.loss_scale_window)

    recompute = bool(args.recompute_activations or args.recompute_granularity)
    tokens = args.seq_length // layout.tensor
    setup = memory.Setup(layout.sharding, world.size, kind, args.micro_batch_size * tokens, recompute)
    remedies: dict[str, dict[str, Any]] = {
        "--micro-batch-size 1": {"tokens": tokens},
        "--recompute-activations": {"recompute": True},
    }
    memory.check(model, setup, remedies, world)
    common.speed_up(args, model, world)

    def initialize(sharded: Any, device: Any) -> None:
        megatron_models.initialize(sharded, args, device)

    return TorchBackend(model, adam, layout, world, kind, initialize, scale)


def train_and_evaluate(
    args: argparse.Namespace, training: Training, valid: Any, test: Any, steps: int, batch_size: int
) -> None:
    """Train, evaluating on the valid set at each interval and on the test set at the end."""

    def evaluate(name: str, dataset: Any, turn: int) -> None:
        # As in Megatron, each evaluation takes the samples that follow those of the previous one.
        if dataset and (samples := args.eval_iters * batch_size):
            mean = training.evaluate(
                dataset, args.micro_batch_size, start=turn * samples, samples=min(samples, len(dataset))
            )["loss"]
            training.reporter.evaluation(training.step, name, loss=mean, perplexity=losses.perplexity(mean))

    exit_at = args.exit_interval and (training.step // args.exit_interval + 1) * args.exit_interval
    for step in training.steps(until=exit_at):
        if (step and step % args.eval_interval == 0) or step == steps:
            evaluate("valid", valid, math.ceil(step / args.eval_interval) - 1)
        if step == steps:
            evaluate("test", test, 0)


def find_tokenizer(args: argparse.Namespace, corpora: list[Any], world: World) -> tuple[Any, int, int | None]:
    """Return the tokenizer if it is known, the size of the vocabulary, and the id of the EOD token."""
    recorded = corpora[0].manifest or {}
    if args.tokenizer_type == "NullTokenizer" and args.vocab_size:
        return None, args.vocab_size + 1, args.vocab_size
    named = args.tokenizer_model or (args.vocab_file and args.merge_file and [args.vocab_file, args.merge_file])
    if named:
        found = spec.find(named)
        encoder = encoders.load(found)
        if corpora[0].tokenizer_digest not in (None, encoder.vocabulary_digest()):
            world.notice(
                f"warning: {corpora[0].prefix} was prepared with {recorded['tokenizer']['name']}, not {found.name}"
            )
        return found, encoder.size, encoder.special_id("eos_token")
    size, needs_eod = args.vocab_size or recorded.get("vocab_size"), args.eod_mask_loss or args.reset_position_ids
    if not size or (needs_eod and recorded.get("eod_id") is None):
        hint = "give --tokenizer-model" + ("" if needs_eod else " or --vocab-size")
        raise UsageError(f"{corpora[0].prefix} does not record its tokenizer", hint=hint)
    return recorded.get("tokenizer", {}).get("source"), size, recorded.get("eod_id")


def build_datasets(
    args: argparse.Namespace, corpora: list[Any], steps: int, batch_size: int, eod: int | None, world: World
) -> tuple[Any, Any, Any]:
    """Return the train, valid and test sets, with as many samples as Megatron would request."""
    evaluated = args.eval_iters * batch_size
    sizes = [args.train_samples or steps * batch_size, (steps // args.eval_interval + 1) * evaluated, evaluated]
    options: dict[str, Any] = {
        "seq_len": args.seq_length,
        "seed": args.seed,
        "eod_id": eod,
        "eod_mask_loss": args.eod_mask_loss,
        "reset_position_ids": args.reset_position_ids,
        "allow_mixed_tokenizers": args.allow_mixed_tokenizers,
        "shuffle_window": args.shuffle_window,
    }
    found: list[Any]
    if args.data_path:
        for index, span in enumerate(indices.split_spans(args.split)):
            if index and span and sizes[index] and not all(indices.sequences_in(span, len(each)) for each in corpora):
                world.notice(f"there is no {indices.SPLITS[index]} set: --split {args.split} gives it no document")
                sizes[index] = 0
        found = list(data.gpt_datasets(args.data_path, split=args.split, num_samples=sizes, **options))
    else:
        blends = {"1,0,0": args.train_data_path, "0,1,0": args.valid_data_path, "0,0,1": args.test_data_path}
        prefixes = [prefix for blend in blends.values() if blend for prefix in builder.read_blend(blend)[0]]
        vocabularies.check_same_tokens([data.open(each) for each in prefixes], args.allow_mixed_tokenizers)
        found = [
            blend and data.gpt_datasets(blend, split=split, num_samples=sizes, **options)[index]
            for index, (split, blend) in enumerate(blends.items())
        ]
    if found[0] is None:
        raise UsageError(f"--split {args.split} leaves nothing to train on")
    return found[0], found[1], found[2]


def learning_rate(args: argparse.Namespace, done: int, steps: int, batch_size: int) -> float:
    """Return Megatron's learning rate for the step that follows `done` steps. Its schedule counts samples."""
    seen = done * batch_size
    decay = args.lr_decay_samples or (args.lr_decay_iters or steps) * batch_size
    warmup = (
        args.lr_warmup_samples or (args.lr_warmup_iters or 0) * batch_size or (args.lr_warmup_fraction or 0) * decay
    )
    if warmup and seen <= warmup:
        return float(args.lr_warmup_init + (args.lr - args.lr_warmup_init) * seen / warmup)
    if args.lr_decay_style == "constant":
        return float(args.lr)
    if seen > decay or decay <= warmup:
        return float(args.min_lr)
    if args.lr_decay_style == "inverse-square-root":
        return float(max(args.min_lr, args.lr * math.sqrt(max(warmup, 1) / max(seen, 1))))
    gone = (seen - warmup) / (decay - warmup)
    left = 1 - gone if args.lr_decay_style == "linear" else (1 + math.cos(math.pi * gone)) / 2
    return float(args.min_lr + left * (args.lr - args.min_lr))


def imbalance(logits: Any, chosen: int) -> Any:
    """Return the Switch Transformer's load-balancing loss for one layer. As in Megatron, an even load gives 1."""
    shares = logits.float().softmax(-1)
    load = torch.zeros_like(shares).scatter_(1, shares.topk(chosen).indices, 1 / chosen).mean(0)
    return (load * shares.mean(0)).sum() * shares.shape[1]


def describe(model_config: Any) -> dict[str, Any]:
    """Return the settings of the model that must not change when training resumes."""
    names = """
        model_type num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size
        ffn_dim num_local_experts num_experts_per_tok vocab_size max_position_embeddings tie_word_embeddings
        attention_bias enable_bias use_bias rope_parameters
    """
    return {name: getattr(model_config, name) for name in names.split() if hasattr(model_config, name)}


def describe_data(args: argparse.Namespace, corpora: list[Any], shares: list[float] | None) -> dict[str, Any]:
    """Return the settings of the data that must not change when training resumes.

    The number of samples is not among them, so that a run can be made longer, as in Megatron.
    """
    return {
        "corpora": ", ".join(f"{len(each.tokens):,} tokens ({each.fingerprint[:12]})" for each in corpora),
        "weights": shares,
        "--split": args.split.replace(" ", "") if args.data_path else None,
        "--seq-length": args.seq_length,
        "--seed": args.seed,
        "--shuffle-window": args.shuffle_window,
    }


def export_tokenizer(tokenizer: Any, directory: Path) -> None:
    """Save the tokenizer beside the model, if it can be found."""
    try:
        found = spec.find(tokenizer) if tokenizer else None
    except data.DataError:  # the corpus names a tokenizer that is not on this host
        return
    if found and found.kind == "sentencepiece":
        shutil.copyfile(found.paths[0], directory / "tokenizer.model")
    elif found and isinstance(encoder := encoders.load(found), encoders.TokenizersEncoder):
        special = {role: token for role in spec.SPECIAL if (token := found.config.get(role))}
        special["eos_token"] = encoder.eos()
        transformers.PreTrainedTokenizerFast(tokenizer_object=encoder.backend, **special).save_pretrained(directory)


if __name__ == "__main__":
    run(main)
