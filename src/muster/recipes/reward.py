"""Train a reward model on preference pairs. This is step 2 of DeepSpeed-Chat, with its flags.

    muster run -n 2 -m muster.recipes.reward --model_name_or_path distilbert/distilgpt2 --data_path pairs.jsonl \\
        --data_split 0,1,0 --per_device_train_batch_size 2 --output_dir out

The result loads with AutoModelForSequenceClassification.
The same command resumes from the newest checkpoint in --output_dir.
"""

import argparse
from typing import Any

import torch

# isort: split
# peft is imported here so that a warm start loads it once. It follows torch, because with torchao it initialises CUDA.
import peft  # noqa: F401
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from muster.errors import UsageError
from muster.recipes import deepspeed_chat_flags, tuning
from muster.recipes.flags import NON_NEGATIVE_INT
from muster.training import attention, flops, preferences
from muster.training.backend import Backend
from muster.training.config import Batch, Loss, Objective
from muster.training.distributed import World, run
from muster.training.preferences import Pair


def main(world: World) -> None:
    """Give the model that the command line names a head that scores texts, train it, and export it."""
    args = parse(world)
    tokenizer = tuning.load_tokenizer(args)
    if args.reward_loss == "tokens":  # DeepSpeed-Chat pads with the EOS token, and scores the token before it.
        tokenizer.pad_token = tokenizer.eos_token
    train, valid = tuning.read_pairs(args, tokenizer)
    settings = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    source = tuning.load_pretrained(args, tokenizer, AutoModelForSequenceClassification, "score.weight", **settings)
    score_every_token(source.model)
    model = tuning.build_model(args, tokenizer, source)
    operations = flops.per_token(model.module)

    world.join()
    backend = tuning.build_backend(args, model, world, texts=2)
    objective = build_objective(args, source.model, tokenizer.pad_token_id, backend, world)
    training = tuning.start_training(args, model, backend, objective._replace(flops_per_token=operations), train, world)
    tuning.train_on_pairs(args, training, valid, world)
    tuning.save_result(args, model, backend, tokenizer, world)


def score_every_token(model: Any) -> None:
    """Make a classifier return its head's score at every position, and not only at the last one of each row."""
    if not hasattr(model, "score"):
        raise UsageError(
            f"this {model.config.model_type} model cannot be a reward model", hint="use a causal language model"
        )
    scores, hooks = [], []

    def before(*_: Any) -> None:
        # This hook is added last, so that it sees the head's result with ZeRO 3's own hook for the backward pass on it.
        hooks.append(model.score.register_forward_hook(lambda _, __, result: scores.append(result)))

    def after(*_: Any) -> Any:
        hooks.pop().remove()
        return SequenceClassifierOutput(logits=scores.pop())

    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)
    # Joined texts have pad tokens and no mask on purpose.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None


def build_objective(args: argparse.Namespace, model: Any, pad_id: int, backend: Backend, world: World) -> Objective:
    """Return the loss of a pair: the mean of -log sigmoid(chosen score - rejected score) over some positions."""
    in_one_row = attention.Probe(model, model.score, backend, world).use_lengths(args.max_seq_len)
    padding_position = -1 if model.config.model_type == "opt" else None  # as OPT works it out from a mask

    def loss(wrapped: Any, batch: Batch) -> Loss:
        pairs = preferences.pairs_of(batch)
        texts: list[Any] = []
        unpadded, compared, lasts = [], [], []
        for pair in pairs:
            sides = pair.chosen, pair.rejected
            scored = [scored_position(side, pad_id) for side in sides]
            if args.reward_loss == "last":
                compared += [torch.tensor([position]) for position in scored]
                texts += sides
            else:
                # A chat template may write a line break after its EOS token, and the exported model scores that.
                end = max(*(end_of(side, pair, pad_id, args) for side in sides), max(scored) + 1)
                compared += [torch.arange(min(pair.divergence, end - 1), end)] * 2
                texts += [F.pad(side, (0, max(end - len(side), 0)), value=pad_id) for side in sides]
            unpadded += [len(side) for side in sides]
            lasts += scored

        inputs, starts = preferences.lay_out(
            texts, in_one_row=in_one_row, unpadded=unpadded, padding_position=padding_position
        )
        places = [start + own for start, own in zip(starts, compared, strict=True)]
        on_device = world.to_device(
            {
                "chosen": torch.cat(places[::2]),
                "rejected": torch.cat(places[1::2]),
                "shares": torch.cat([torch.full(own.shape, 1 / len(own)) for own in places[::2]]),
                "lasts": torch.tensor(starts) + torch.tensor(lasts),
            }
        )
        scores = wrapped(**world.to_device(inputs), use_cache=False).logits.flatten().float()
        margins = scores[on_device["chosen"]] - scores[on_device["rejected"]]
        summed = -(F.logsigmoid(margins) * on_device["shares"]).sum()
        return preferences.loss_of(batch, summed, scores[on_device["lasts"]])

    return Objective(loss, preferences.count_pairs, preferences.count_tokens)


def scored_position(text: Any, pad_id: int) -> int:
    """Return the position whose score transformers gives as that of a text: its last token that is not padding."""
    return int((torch.arange(len(text)) * (text != pad_id)).argmax())


def end_of(text: Any, pair: Pair, pad_id: int, args: argparse.Namespace) -> int:
    """Return where DeepSpeed-Chat takes a text to end: at its first pad token after `--num_padding_at_beginning`.

    In a chat, an earlier turn may end with that token too. DeepSpeed-Chat's loss is then NaN, and here the text's real
    end is used.
    """
    pads = [*(text == pad_id).nonzero().flatten().tolist(), *range(len(text), args.max_seq_len)]
    end: int = pads[args.num_padding_at_beginning] if len(pads) > args.num_padding_at_beginning else args.max_seq_len
    return end if end > pair.divergence else len(text)


def parse(world: World) -> argparse.Namespace:
    """Parse and check the command line."""
    flags = deepspeed_chat_flags.create("reward", __doc__, step=2, rate=5e-5)
    flags.flag(
        "--reward_loss",
        choices=("tokens", "last"),
        default="tokens",
        help="compare the scores of every token from where the answers differ, as DeepSpeed-Chat does; or only those "
        "of their last tokens, as TRL does",
    )
    flags.flag(
        "--num_padding_at_beginning",
        type=NON_NEGATIVE_INT,
        default=1,
        help="how many EOS tokens come before the one that ends a text; OPT starts each text with one",
    )
    return deepspeed_chat_flags.parse(flags, 2, world)


if __name__ == "__main__":
    run(main)
