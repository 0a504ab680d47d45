"""Pretraining of GPT, Llama and Mixtral shapes, with Megatron's flags, and its samples in its order.

    muster data prepare web.jsonl --tokenizer openai-community/gpt2 --append-eod --output-prefix web
    muster run -n 2 -m muster.recipes.pretrain --data-path web_text_document --save out --num-layers 4 \\
        --hidden-size 128 --num-attention-heads 4 --seq-length 128 --micro-batch-size 4 --train-iters 200 --lr 1e-3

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
from muster.data.datasets.megatron import builder, indices
from muster.data.tokenizers import encoders, spec
from muster.errors import UsageError
from muster.recipes import megatron_flags, megatron_models
from muster.training import losses, packing_probe, precision, pretrained
from muster.training.backend import Adam, TorchEngine
from muster.training.config import Course, Keeping, Objective, folder_of
from muster.training.distributed import World, run
from muster.training.loop import Training
from muster.training.resume import batch_on_resuming


def main(world: World) -> None:
    args = megatron_flags.parse(__doc__, world)
    output = folder_of(args.save)

    prefixes, shares = builder.read_blend(args.data_path or args.train_data_path)
    corpora = [data.open(each) for each in prefixes]
    tokenizer, vocabulary, eod = find_tokenizer(args, corpora, world)
    config = megatron_models.configure(args, vocabulary, eod, world)
    layout = megatron_models.layout(args, config, world.size)
    ranks, sources = world.size // layout.tensor, [output, None if args.finetune else folder_of(args.load)]
    # The order of the samples depends on how many are asked for, so that must not change with the number of ranks.
    batch_size = args.global_batch_size or batch_on_resuming(sources, args.micro_batch_size, ranks)
    steps = args.train_iters or max(args.train_samples // batch_size, 1)
    train, valid, test = build_datasets(args, corpora, steps, batch_size, eod, world)

    world.join()
    model = megatron_models.empty_model(config)
    if args.recompute_activations or args.recompute_granularity:
        pretrained.recompute_activations(model)
    head = model.get_output_embeddings()
    balance = args.moe_aux_loss_coeff if args.num_experts and args.moe_router_load_balancing_type != "none" else 0

    routed: list[Any] = []  # each layer's router logits, in the forward pass under way
    for layer in model.model.layers if balance else ():
        layer.mlp.gate.register_forward_hook(lambda _, __, result: routed.append(result[0]))

    def targets(batch: dict[str, Any]) -> Any:
        highest = int(torch.maximum(batch["tokens"].max(), batch["labels"].max()))
        if highest >= config.vocab_size:
            hint = "name the tokenizer that it was prepared with"
            raise UsageError(f"the corpus has the id {highest}, and the vocabulary only {vocabulary}", hint=hint)
        return batch["labels"].masked_fill(batch["loss_mask"] == 0, losses.IGNORED)  # Megatron's are already shifted

    def loss(wrapped: Any, batch: dict[str, Any], wanted: Any) -> tuple[Any, Any]:
        inputs = {"input_ids": batch["tokens"]}
        if args.reset_attention_mask:
            inputs = packing_probe.by_mask(batch["tokens"], batch["position_ids"])
        routed.clear()
        summed = losses.summed(wrapped, head, wanted, **inputs)
        return summed, balance * sum(imbalance(layer, args.moe_router_topk) for layer in routed) if balance else None

    kind = precision.choose("bf16" if args.bf16 else "fp16" if args.fp16 else "fp32", world)
    engine = TorchEngine(
        model,
        Adam(
            lambda _, parameter: (args.lr, args.weight_decay if parameter.ndim > 1 else 0.0),
            (args.adam_beta1, args.adam_beta2),
            args.adam_eps,
            args.clip_grad,
        ),
        layout,
        world,
        kind,
        scale=precision.LossScale(
            enabled=kind == "fp16", initial=args.initial_loss_scale, window=args.loss_scale_window
        ),
        initialise=lambda spread: megatron_models.initialise(spread, args, world.device),
    )
    course = Course(
        train,
        micro_batch=args.micro_batch_size,
        global_batch=args.global_batch_size or args.micro_batch_size * ranks,
        seed=args.seed,
        peak_rate=args.lr,
        schedule=lambda training: learning_rate(args, training.step, steps, batch_size) / (args.lr or 1),
        steps=steps,
        shuffle=False,
        copies=layout.tensor,
        batch_follows_ranks=args.global_batch_size is None,
    )
    keeping = Keeping(
        output,
        {"model": describe(config), "data set": describe_data(args, corpora, shares)},
        args.save_interval,
        args.keep_checkpoints,
        source=folder_of(args.load),
        weights_only=args.finetune,
        tensorboard=folder_of(args.tensorboard_dir),
        log_interval=args.log_interval,
    )
    training = Training(engine, Objective(targets, loss, lambda batch: batch["tokens"].numel()), course, keeping, world)
    if args.no_load_optim and training.step:
        world.notice("--no-load-optim has no effect when a run resumes; --finetune takes only the weights of --load")

    def evaluate(name: str, dataset: Any, turn: int) -> None:
        """Like Megatron, each turn takes the samples that follow those of the turn before."""
        if dataset and (samples := args.eval_iters * batch_size):
            mean = training.evaluate(
                dataset, args.micro_batch_size, start=turn * samples, samples=min(samples, len(dataset))
            )
            training.reporter.evaluation(training.step, name, loss=mean, perplexity=losses.perplexity(mean))

    exit_at = args.exit_interval and (training.step // args.exit_interval + 1) * args.exit_interval
    for step in training.steps(until=exit_at):
        if (step and step % args.eval_interval == 0) or step == steps:
            evaluate("valid", valid, math.ceil(step / args.eval_interval) - 1)
        if step == steps:
            evaluate("test", test, 0)
    training.reporter.close()

    if output is None:
        world.notice("nothing was saved, since there is no --save")
        return
    weights = engine.whole_weights()
    if world.rank == 0:
        result = megatron_models.empty_model(config)
        megatron_models.materialise(result, torch.device("cpu"))
        pretrained.put(result, weights)
        with pretrained.exporting(output, world) as folder:
            transformers.utils.logging.disable_progress_bar()
            result.save_pretrained(folder)
            export_tokenizer(tokenizer, folder)


def find_tokenizer(args: argparse.Namespace, corpora: list[Any], world: World) -> tuple[Any, int, int | None]:
    """The tokenizer, if it is known; the size of the vocabulary; and EOD."""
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
    evaluated = args.eval_iters * batch_size
    sizes = [args.train_samples or steps * batch_size, (steps // args.eval_interval + 1) * evaluated, evaluated]
    options: dict[str, Any] = {
        "seq_len": args.seq_length,
        "seed": args.seed,
        "eod_id": eod,
        "eod_mask_loss": args.eod_mask_loss,
        "reset_position_ids": args.reset_position_ids,
    }
    found: list[Any]
    if args.data_path:
        for place, span in enumerate(indices.split_spans(args.split)):
            if place and span and sizes[place] and not all(indices.sequences_in(span, len(each)) for each in corpora):
                world.notice(f"there is no {indices.SPLITS[place]} set: --split {args.split} gives it no document")
                sizes[place] = 0
        found = list(data.gpt_datasets(args.data_path, split=args.split, num_samples=sizes, **options))
    else:
        blends = {"1,0,0": args.train_data_path, "0,1,0": args.valid_data_path, "0,0,1": args.test_data_path}
        found = [
            blend and data.gpt_datasets(blend, split=split, num_samples=sizes, **options)[place]
            for place, (split, blend) in enumerate(blends.items())
        ]
    if found[0] is None:
        raise UsageError(f"--split {args.split} leaves nothing to train on")
    return found[0], found[1], found[2]


def learning_rate(args: argparse.Namespace, done: int, steps: int, batch_size: int) -> float:
    """Megatron's, for the step that follows `done` steps. It counts samples."""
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
    """The Switch Transformer's balancing loss for one layer, scaled as in Megatron: 1 where the load is even."""
    shares = logits.float().softmax(-1)
    load = torch.zeros_like(shares).scatter_(1, shares.topk(chosen).indices, 1 / chosen).mean(0)
    return (load * shares.mean(0)).sum() * shares.shape[1]


def describe(config: Any) -> dict[str, Any]:
    names = """
        model_type num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size
        ffn_dim num_local_experts num_experts_per_tok vocab_size max_position_embeddings tie_word_embeddings
        attention_bias enable_bias use_bias rope_parameters
    """
    return {name: getattr(config, name) for name in names.split() if hasattr(config, name)}


def describe_data(args: argparse.Namespace, corpora: list[Any], shares: list[float] | None) -> dict[str, Any]:
    """Not the number of samples, so that a run can be made longer, as in Megatron."""
    return {
        "corpora": ", ".join(f"{len(each.tokens):,} tokens ({each.fingerprint[:12]})" for each in corpora),
        "weights": shares,
        "--split": args.split.replace(" ", "") if args.data_path else None,
        "--seq-length": args.seq_length,
        "--seed": args.seed,
    }


def export_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        found = spec.find(tokenizer) if tokenizer else None
    except data.DataError:  # the corpus names one that is not here
        return
    if found and found.kind == "sentencepiece":
        shutil.copyfile(found.paths[0], folder / "tokenizer.model")
    elif found and isinstance(encoder := encoders.load(found), encoders.Tokenizers):
        special = {role: token for role in spec.SPECIAL if (token := found.config.get(role))}
        special["eos_token"] = encoder.eos()
        transformers.PreTrainedTokenizerFast(tokenizer_object=encoder.backend, **special).save_pretrained(folder)


if __name__ == "__main__":
    run(main)
