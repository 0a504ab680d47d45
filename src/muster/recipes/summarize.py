"""Fine-tune T5 to summarize, with FSDP. This is PyTorch's T5 example, with its options, reading files on disk.

    muster run -n 2 -m muster.recipes.summarize --model_name google-t5/t5-small --data_path data/wikihowAll.csv \\
        --output_dir out

Other files need --source_column and --target_column. The same command resumes from the newest checkpoint.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import muster
from muster import data, formatting
from muster.errors import UsageError
from muster.recipes import common
from muster.recipes.flags import (
    FRACTION,
    NON_NEGATIVE_FLOAT,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    SEED,
    Flags,
    describe_dataset,
)
from muster.training import export, flops, losses, memory, precision, pretrained, rouge
from muster.training.backend import Adam, TorchBackend
from muster.training.config import Batch, Loss, Objective, TrainConfig, optional_path
from muster.training.distributed import World, run
from muster.training.loop import Training
from muster.training.metrics import peak_memory
from muster.training.parallel import Layout, Sharding
from muster.training.pretrained import Pretrained
from muster.training.t5_encoder import UnpaddedEncoder

STRATEGIES: dict[str, Sharding] = {
    "FULL_SHARD": "full",
    "SHARD_GRAD_OP": "gradients",
    "HYBRID_SHARD": "hybrid",
    "NO_SHARD": "replicated",
}


def main(world: World) -> None:
    """Fine-tune the model that the command line names, export it, and score its summaries."""
    args = parse(world)
    output = optional_path(args.output_dir)
    pretrained.check_output_differs(args.model_name, output)

    tokenizer = pretrained.load(AutoTokenizer, args.model_name)
    train, valid = read_pairs(args, tokenizer)
    model_config = pretrained.load_config(args.model_name, args.dropout)
    source = Pretrained(AutoModelForSeq2SeqLM, args.model_name, model_config, args.seed)
    model = source.model
    objective = build_objective(model, world)
    if args.fsdp_activation_checkpointing:
        pretrained.recompute_activations(model)

    world.join()
    backend = build_backend(source, args, world)
    config = TrainConfig(
        train,
        micro_batch=args.batch_size,
        global_batch=args.batch_size * args.gradient_accumulation_steps * world.size,
        seed=args.seed,
        peak_lr=args.lr,
        schedule=lambda training: float(args.gamma**training.epoch),
        epochs=args.epochs or (None if args.max_steps else 2),
        steps=args.max_steps,
        batch_follows_ranks=True,
    )
    about_data = describe_dataset(args, train, "source_prefix", "max_source_length", "max_target_length")
    checkpointing = common.checkpointing(
        args, output, source.identity, about_data, tensorboard=optional_path(args.tensorboard_path)
    )
    training = Training(backend, objective, config, checkpointing, world)
    validating = args.run_validation and bool(valid)
    if args.run_validation and valid is not None and not validating:
        world.notice("there is no validation, since no row is held out for it")

    for step in training.steps():
        if training.between_epochs and validating:
            samples = min(len(valid), args.max_eval_samples or len(valid))
            mean = training.evaluate(valid, args.test_batch_size, samples=samples)["loss"]
            training.reporter.evaluation(step, "valid", loss=mean)
        if training.between_epochs and args.track_memory and step:
            world.say(peak_memory(world))

    common.save_result(args, source, model, backend, tokenizer, output, world)
    if validating and args.rouge_samples:
        # A sharded model cannot generate on one rank alone, so the exported one is scored.
        with tempfile.TemporaryDirectory() as scratch:
            if output is None:
                export.save(model, backend, source, torch.float32, Path(scratch), world, tokenizer.save_pretrained)
            if world.rank == 0:
                models = [(0, args.model_name), (training.step, str(output or scratch))]
                compare(args, models, tokenizer, valid, training, world)
    training.reporter.close()


def build_objective(model: Any, world: World) -> Objective:
    """Return the loss on the targets, with teacher forcing."""
    head, shift = model.get_output_embeddings(), model.prepare_decoder_input_ids_from_labels
    encoder = UnpaddedEncoder(model.encoder, world) if UnpaddedEncoder.suits(model) else None

    def loss(wrapped: Any, batch: Batch) -> Loss:
        # Padding has the label -100, so it adds nothing to the loss, and columns of only padding can be dropped.
        targets = batch["labels"][:, : max(int((batch["labels"] != losses.IGNORED).sum(1).max()), 1)]
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        inputs["decoder_input_ids"] = shift(labels=targets)
        if encoder:
            encoder.expect(batch["attention_mask"])
        return Loss(losses.cross_entropy(wrapped, head, targets, world, **inputs).sum())

    def count(batch: Batch) -> int:
        return losses.count_labels(batch["labels"])

    def tokens(batch: Batch) -> int:
        return int(batch["attention_mask"].sum()) + count(batch)

    return Objective(loss, count, tokens, labels_follow_inputs=False, flops_per_token=flops.per_token(model))


def build_backend(source: Pretrained, args: argparse.Namespace, world: World) -> TorchBackend:
    """Check that the model fits, shard and load it, and create its optimizer."""
    model = source.model
    asked = args.dtype or ("fp16" if args.use_fp16 else "auto" if args.mixed_precision else "fp32")
    kind = precision.choose(asked, world, overflows_in_fp16="t5" in model.config.model_type)
    layout = Layout(STRATEGIES[args.sharding_strategy], host_size=int(os.environ.get("LOCAL_WORLD_SIZE", world.size)))

    tokens = (args.max_source_length + args.max_target_length) // 2  # each passes through half of the blocks
    shards = layout.host_size if layout.sharding == "hybrid" else world.size
    setup = memory.Setup(layout.sharding, shards, kind, args.batch_size * tokens, args.fsdp_activation_checkpointing)
    remedies: dict[str, dict[str, Any]] = {
        "--sharding_strategy FULL_SHARD": {"sharding": "full", "shards": world.size},
        f"--batch-size 1 --gradient_accumulation_steps {args.batch_size * args.gradient_accumulation_steps}": {
            "tokens": tokens
        },
        "--fsdp_activation_checkpointing": {"recompute": True},
    }
    memory.check(model, setup, remedies, world)

    common.speed_up(args, model, world)
    adam = Adam(lambda *_: (args.lr, args.weight_decay), clip=args.clip_grad)
    return TorchBackend(model, adam, layout, world, kind, source.fill)


def read_pairs(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, Any]:
    """Return the train and valid datasets. The valid one is None if `--split` gives it no share."""

    def read(paths: list[str], **splitting: Any) -> Any:
        return data.pair_datasets(
            paths,
            tokenizer,
            source=args.source_column,
            target=args.target_column,
            prefix=args.source_prefix,
            max_source_len=args.max_source_length,
            max_target_len=args.max_target_length,
            skip_malformed=args.skip_malformed or None,
            **splitting,
        )

    if args.validation_path:
        return read(args.data_path, split="1")[0], read(args.validation_path, split="1")[0]
    train, valid, _ = read(args.data_path, split=args.split, titles=args.titles)
    if train is None:
        raise UsageError(f"--split {args.split} leaves nothing to train on")
    return train, valid


def compare(
    args: argparse.Namespace,
    models: list[tuple[int, str]],
    tokenizer: Any,
    valid: Any,
    training: Training,
    world: World,
) -> None:
    """Report ROUGE before and after training, and print a few summaries.

    Even the untrained model is scored at the end, so that generating text does not delay the first step.
    """
    items = [valid[index] for index in range(min(len(valid), args.rouge_samples))]
    references = tokenizer.batch_decode([item["labels"].tolist() for item in items], skip_special_tokens=True)
    written: list[list[str]] = []
    for step, path in models:
        model = pretrained.load(AutoModelForSeq2SeqLM, path, dtype=torch.float32).to(world.device)
        written.append([])
        for start in range(0, len(items), 16):
            batch = valid.collate(items[start : start + 16])
            inputs = {name: batch[name].to(world.device) for name in ("input_ids", "attention_mask")}
            ids = model.generate(**inputs, max_new_tokens=args.max_target_length, num_beams=1, do_sample=False)
            written[-1] += tokenizer.batch_decode(ids, skip_special_tokens=True)
            muster.progress(training.step)
        training.reporter.evaluation(step, "summaries", **rouge.scores(written[-1], references))
        del model  # before the next one is loaded
    for texts in list(zip(references, *written, strict=True))[:3]:
        lines = (
            f"  {name:<10} {formatting.shorten(text, 300)}"
            for name, text in zip(("reference", "before", "after"), texts, strict=True)
        )
        world.say(formatting.printable("\n".join(["", *lines])))


def parse(world: World) -> argparse.Namespace:
    """Parse the command line, and tell the user about flags that override each other."""
    flags = Flags("summarize", __doc__)
    flag, switch = flags.flag, flags.switch
    flag(
        "--model_name",
        "--model_name_or_path",
        default="google-t5/t5-base",
        help="a sequence-to-sequence model on the Hub, or its directory",
    )
    flag(
        "--data_path",
        "--train_file",
        nargs="+",
        default=["data/wikihowAll.csv"],
        metavar="FILE",
        help="the files of texts and summaries",
    )
    flag(
        "--validation_path",
        "--validation_file",
        nargs="+",
        metavar="FILE",
        help="files to validate on, instead of a share of --data_path",
    )
    flag("--source_column", help="the column of text to summarize (default: WikiHow's columns)")
    flag("--target_column", help="the column of summaries; needed with --source_column")
    flag("--split", default="90,5,5", help="the shares of train, valid and test, by a hash of the title")
    flag("--titles", nargs="+", metavar="PATH", help="split by WikiHow's lists of titles instead of --split")
    flag("--source_prefix", default="", help='text to put before each source; T5 was trained with "summarize: "')
    flag("--max_source_length", type=POSITIVE_INT, default=512, help="the most tokens in a text")
    flag("--max_target_length", type=POSITIVE_INT, default=150, help="the most tokens in a summary")
    switch("--skip_malformed", help="skip and count malformed rows instead of failing")

    flag(
        "--batch-size",
        "--batch_size_training",
        type=POSITIVE_INT,
        default=4,
        help="samples per rank in each forward pass",
    )
    flag("--test-batch-size", type=POSITIVE_INT, default=4, help="the samples in each rank's validation batch")
    flag("--gradient_accumulation_steps", type=POSITIVE_INT, default=1, help="the batches in each optimizer step")
    flag("--epochs", type=POSITIVE_INT, help="(default: 2, or as many as --max_steps needs)")
    flag("--max_steps", type=POSITIVE_INT, help="stop after this many optimizer steps")
    flag("--lr", "--learning_rate", type=NON_NEGATIVE_FLOAT, default=0.002, help="the learning rate")
    flag(
        "--gamma",
        type=NON_NEGATIVE_FLOAT,
        default=0.85,
        help="the learning rate is multiplied by this after each epoch",
    )
    flag("--weight_decay", type=NON_NEGATIVE_FLOAT, default=0.01, help="AdamW's weight decay")
    flag("--clip_grad", type=NON_NEGATIVE_FLOAT, default=0.0, help="the maximum gradient norm; 0 does not clip")
    flag("--dropout", type=FRACTION, help="the dropout rate (default: the model's own)")
    flag("--seed", type=SEED, default=1, help="the seed of the data's order and of new weights")

    switch("--run_validation", default=True, help="validate after each epoch")
    flag("--max_eval_samples", type=POSITIVE_INT, help="validate on at most this many rows")
    flag("--rouge_samples", type=NON_NEGATIVE_INT, default=64, help="how many summaries to write and score")
    switch("--track_memory", default=True, help="report the peak memory of a rank")
    flag(
        "--sharding_strategy",
        type=str.upper,
        choices=STRATEGIES,
        default="FULL_SHARD",
        help="how FSDP shards the model",
    )
    switch(
        "--fsdp_activation_checkpointing",
        "--activation_checkpointing",
        help="recompute activations in the backward pass, to save memory",
    )
    switch("--mixed_precision", default=True, help="compute in bf16 on a GPU that supports it")
    switch("--use_fp16", help="compute in fp16; T5 overflows in fp16, and uses fp32 instead")
    flag("--dtype", choices=precision.TYPES, help="the type to compute in; overrides --mixed_precision and --use_fp16")

    flags.directory("--output_dir", help="where to write the model, its checkpoints and metrics.jsonl")
    common.add_flags(flags)
    flags.directory("--tensorboard_path", help="the directory for TensorBoard's files")
    args = flags.parse()
    ways = [name for name in ("validation_path", "titles", "split") if name in flags.given]
    for unused in ways[1:]:
        world.notice(f"--{unused} has no effect, since --{ways[0]} says which rows are held out")
    args.settings = flags.settings(args)
    return args


if __name__ == "__main__":
    run(main)
