import argparse
import random
import re

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from muster import data
from muster.errors import UsageError
from muster.recipes import pretrain
from muster.training.distributed import World
from tests.recipes import plain
from tests.recipes.plain import PRETRAIN

load = AutoModelForCausalLM.from_pretrained
CALM = PRETRAIN + "--attention-dropout 0 --hidden-dropout 0 "
SHAPES = {
    "gpt": CALM,
    "llama": CALM + "--swiglu --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights ",
    "mixtral": CALM + "--num-experts 4 --ffn-hidden-size 16 ",
}


# Its batch follows from the ranks. On four, it takes two epochs of the corpus; on two, it would take one.
UNSET = CALM.replace("--global-batch-size 8", "") + "--data-path a_text_document --train-iters 30 --exit-interval 4 "


@pytest.mark.integration
def test_every_layout_gives_the_losses_of_one_rank_and_of_a_plain_loop(lab):
    sentencepiece.SentencePieceTrainer.train(input="a.txt", model_prefix="pieces", vocab_size=40, minloglevel=2)
    alone = lab.run(
        1,
        **SHAPES,
        **{f"{name}_start": flags + "--lr 0 --train-iters 1" for name, flags in SHAPES.items()},
        balanced=SHAPES["mixtral"] + "--moe-aux-loss-coeff 1 --recompute-activations --overlap-grad-reduce",
        half=CALM + "--fp16 --initial-loss-scale 4194304 --train-iters 12 --lr-decay-style constant",
        rotary=CALM + "--position-embedding-type rope --reset-position-ids --reset-attention-mask --eod-mask-loss "
        "--tokenizer-type Llama2Tokenizer --tokenizer-model pieces.model",
        tuned=CALM + "--load gpt --finetune --lr 0 --train-iters 1",
        untuned=CALM + "--load nowhere --finetune",
        misled=CALM + "--load opt",
        early=CALM + "--load nowhere --exit-interval 1",
        shortened=(CALM + "--train-iters 1", ("gpt", 4)),
        dense=SHAPES["llama"] + "--ffn-hidden-size 24 --moe-ffn-hidden-size 8 --train-iters 1",
    )
    layouts = {
        "gpt_tensor": CALM + "--tensor-model-parallel-size 2",
        "llama_tensor": SHAPES["llama"] + "--tensor-model-parallel-size 2",
        "mixtral_experts": SHAPES["mixtral"] + "--expert-model-parallel-size 2",
    }
    lab.run(
        4,
        **layouts,
        gpt_moved=(CALM + "--tensor-model-parallel-size 4", ("gpt", 2)),
        unset=UNSET,
        unset_moved=(UNSET + "--tensor-model-parallel-size 2", ("unset", 2)),
    )

    train, _, _ = data.gpt_datasets(
        [30, "a_text_document", 70, "b_text_document"], seq_len=16, split="90,10,0", num_samples=(32, 8, 0)
    )
    rows = torch.tensor([[*item["tokens"], item["labels"][-1]] for item in (train[n] for n in range(32))])
    batches = [
        {"input_ids": each[:, :-1], "labels": each[:, :-1], "shift_labels": each[:, 1:].contiguous()}
        for each in rows.split(8)
    ]
    for layout in layouts:
        name = layout.partition("_")[0]
        model = load(f"{name}_start")
        losses, norms = plain.train(
            model, batches, [0.01, 0.0075, 0.005, 0.0025], decay=0.01, betas=(0.9, 0.999), clip=0.3
        )
        for run in (name, layout):
            assert lab.metrics(run) == pytest.approx(losses, abs=2e-5), run
            assert lab.metrics(run, "grad_norm") == pytest.approx(norms, rel=1e-3), run
            assert plain.same_logits(load(run), model), run
        assert lab.metrics(layout, file="eval") == pytest.approx(lab.metrics(name, file="eval"), abs=2e-5)
    assert lab.metrics("gpt_moved") == pytest.approx(lab.metrics("gpt")[2:], abs=2e-5)
    assert lab.metrics("unset_moved") == pytest.approx(lab.metrics("unset")[2:], abs=2e-5)
    assert [load(name).config.model_type for name in (*SHAPES, "rotary")] == ["opt", "llama", "mixtral", "starcoder2"]
    assert AutoTokenizer.from_pretrained("gpt").encode("one two") == [3, 4]

    assert lab.metrics("balanced")[0] == lab.metrics("mixtral")[0]
    assert lab.metrics("balanced", "grad_norm")[0] != pytest.approx(lab.metrics("mixtral", "grad_norm")[0])
    assert "no effect here: --overlap-grad-reduce" in alone.balanced.said
    skipped = lab.metrics("half", "skipped")
    assert skipped[0] and not skipped[-1] and lab.metrics("half")[-1] < lab.metrics("half")[0]
    assert lab.metrics("tuned", "step") == [1] and lab.weights("tuned") == lab.weights("gpt")
    assert all("holds no checkpoint to start from" in each.error for each in (alone.untuned, alone.misled))
    assert "starts from the beginning" in alone.early.said and lab.metrics("early", "step") == [1]
    assert "stopped at step 1 of 4" in alone.early.said and "stopped" not in alone.gpt.said
    assert "nothing left to train" in alone.shortened.said and lab.weights("shortened") == lab.weights("gpt")
    assert load("dense").config.intermediate_size == 24


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tensor-model-parallel-size 3", "model-parallel size, 3\n.*expert parallelism; .*size 2; .*size 4\n"),
        (
            "--num-experts 6 --expert-model-parallel-size 4",
            "experts 6 is not divisible.*\n.*--expert-model-parallel-size 2\n",
        ),
        ("--swiglu --group-query-attention --tensor-model-parallel-size 2", "query groups, 1, is not divisible"),
        ("--global-batch-size 12", "not divisible by 8.*\n.*work: --tensor-model-parallel-size 2"),
        ("--pipeline-model-parallel-size 2", "not supported\n.*run Megatron itself"),
        ("--qk-layernorm", "does not support --qk-layernorm\n.*run Megatron itself"),
        ("--swiglu --hidden-dropout 0.1", "Llama does not support this use of --hidden-dropout"),
        ("--lr-decay-stile cosine", "did you mean --lr-decay-style"),
        ("--lr nan", "expected a number"),
        ("--qk-layernorm --lr-decay-stile cosine", "--qk-layernorm, --lr-decay-stile\n.*did you mean.*Megatron itself"),
        ("--swiglu --hidden-size 12", "heads of an even size, not 3"),
        ("--hidden-size 18", "18 is not divisible by --num-attention-heads 4"),
        ("--adam-beta2 1", "must be below 1"),
        ("--finetune", "--finetune needs --load"),
        ("--load theirs", "holds Megatron's own checkpoints"),
    ],
)
def test_what_cannot_be_done_is_refused_before_a_model_is_built(lab, ws, monkeypatch, flags, expected):
    ws.write("theirs/latest_checkpointed_iteration.txt", "2000")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr("sys.argv", [*PRETRAIN.split(), *flags.split()])
    monkeypatch.setattr(World, "join", None)
    with pytest.raises(UsageError) as refusal:
        pretrain.main(World())
    assert re.search(expected, refusal.value.render())


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root"])
def test_the_learning_rate_is_megatrons(style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    chance = random.Random(style)
    for _ in range(20):
        batch, warmup, decay = chance.randint(1, 9), chance.randrange(5), chance.randint(6, 30)
        optimizer = torch.optim.SGD([torch.zeros(1)])
        theirs = OptimizerParamScheduler(
            optimizer, 1e-5, 1e-2, 1e-4, warmup * batch, decay * batch, style, 0, 0, 1, "constant"
        )
        args = argparse.Namespace(
            lr=1e-2,
            min_lr=1e-4,
            lr_warmup_init=1e-5,
            lr_decay_style=style,
            lr_decay_iters=decay,
            lr_warmup_iters=warmup,
        )
        args.lr_decay_samples = args.lr_warmup_samples = args.lr_warmup_fraction = None
        for done in range(25):
            assert pretrain.learning_rate(args, done, 25, batch) == pytest.approx(optimizer.param_groups[0]["lr"])
            theirs.step(batch)


def test_the_balancing_loss_is_megatrons():
    from megatron.core.transformer.moe.moe_utils import switch_load_balancing_loss_func

    logits = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)) + torch.arange(6)
    counts = torch.bincount(logits.topk(2).indices.flatten(), minlength=6)
    theirs = switch_load_balancing_loss_func(logits.softmax(-1), counts, 40, 2, 6, 1.0)
    assert pretrain.imbalance(logits, 2).item() == pytest.approx(theirs.item())
