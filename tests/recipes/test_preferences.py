"""`reward` and `dpo`: their losses beside DeepSpeed-Chat's and TRL's own code, and their layouts."""

import json
import math
import runpy
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from muster import data
from muster.recipes import dpo, reward
from muster.training.preferences import PairRows
from tests.recipes.plain import PAIRS
from tests.training.test_models import WIDE, tiny

pytestmark = pytest.mark.integration

KINDS = {"opt": {"ffn_dim": 16}, "llama": WIDE, "bloom": {}}  # BLOOM cannot have its texts joined in one row
# One step on all 48 pairs, so that the first loss is that of a known batch.
WHOLE = PAIRS + "--per_device_train_batch_size 48 --max_steps 1 --dropout 0 --model_name_or_path model --no-eval "
TRAINER = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def save_model(kind):
    tiny(kind, "eager", **KINDS[kind]).save_pretrained("model")
    tokenizer = AutoTokenizer.from_pretrained("opt")
    tokenizer.save_pretrained("model")
    return tokenizer


def rows_for_trl(ws):
    rows = json.loads((ws.path / "pairs/train.json").read_text())
    return datasets.Dataset.from_list([row | {"prompt": row["prompt"] + " "} for row in rows])


def loss_on_padded_rows(model, tokenizer, skipped, ids, mask):
    """Restate DeepSpeed-Chat's loss: scores are compared from where a pair differs to where its longer text ends."""
    scores = model.score(model.base_model(ids, attention_mask=mask)[0]).squeeze(-1)
    ends = ((ids == tokenizer.pad_token_id).cumsum(1) <= skipped).sum(1).view(2, -1)
    differed = torch.ne(*ids.chunk(2)).cumsum(1) > 0
    compared = differed & (torch.arange(ids.shape[1]) < ends.amax(0)[:, None])
    each_token = torch.nn.functional.softplus(-torch.sub(*scores.chunk(2))) * compared
    last_scores = scores.chunk(2)[0].gather(1, ends[0, :, None] - 1)
    return (each_token.sum(1) / compared.sum(1)).mean(), last_scores.mean()


@pytest.fixture(params=["restated", pytest.param("original", marks=pytest.mark.slow)])
def expected_loss(request):
    if request.param == "restated":
        return loss_on_padded_rows
    source = request.getfixturevalue("deepspeed_chat") / "dschat/utils/model/reward_model.py"

    def original(model, tokenizer, skipped, ids, mask):
        theirs = runpy.run_path(source)["RewardModel"](model.base_model, tokenizer, skipped)
        theirs.v_head = model.score
        result = theirs(ids, attention_mask=mask)
        return result["loss"], result["chosen_mean_scores"].mean()

    return original


@pytest.mark.parametrize(("kind", "skipped"), [("opt", 1), ("llama", 0), ("bloom", 1)])
def test_the_reward_loss_is_deepspeed_chats(run, lab, expected_loss, kind, skipped):
    tokenizer = save_model(kind)
    tokenizer.pad_token = tokenizer.eos_token
    run(reward, WHOLE + f"--learning_rate 0 --num_padding_at_beginning {skipped} --output_dir out")

    model = AutoModelForSequenceClassification.from_pretrained("out")
    train, _ = data.create_prompt_dataset(0, ["pairs"], "0,1,0", "", 2, 1, tokenizer, 32, "</s>")
    chosen, chosen_mask, rejected, rejected_mask = map(torch.cat, zip(*train, strict=True))
    ids, mask = torch.cat([chosen, rejected]), torch.cat([chosen_mask, rejected_mask])
    loss, chosen_score = expected_loss(model, tokenizer, skipped, ids, mask)
    loss.backward()
    assert lab.metrics("out") == pytest.approx([loss.item()], abs=1e-5)
    if not skipped:  # otherwise DeepSpeed-Chat reports the score of a pad token, since these texts have no BOS
        assert lab.metrics("out", "chosen_reward") == pytest.approx([chosen_score.item()], abs=1e-5)
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert lab.metrics("out", "grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_the_reward_loss_of_last_tokens_is_trls(run, lab, ws):
    tokenizer = save_model("llama")
    run(reward, WHOLE + "--learning_rate 0 --reward_loss last --output_dir out")
    model = AutoModelForSequenceClassification.from_pretrained("out")
    trainer = trl.RewardTrainer(model, trl.RewardConfig(**TRAINER), None, rows_for_trl(ws), processing_class=tokenizer)
    theirs = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    assert lab.metrics("out") == pytest.approx([theirs.item()], abs=1e-5)


@pytest.mark.parametrize("loss", ["tokens", "last"])
@pytest.mark.parametrize(("ending", "pad"), [("</s>", None), ("</s> the", "<pad>")])
def test_the_export_gives_the_scores_that_were_trained(run, lab, loss, ending, pad):
    tokenizer = save_model("llama")
    tokenizer.pad_token = pad and tokenizer.pad_token
    tokenizer.chat_template = "{% for m in messages %} {{ m.content }}" + ending + "{% endfor %}"
    tokenizer.save_pretrained("model")
    flags = f"--as_chat --reward_loss {loss} --learning_rate 1e-2 --lr_scheduler_type constant --output_dir out "
    run(reward, WHOLE + flags + "--max_steps 8")
    model = AutoModelForSequenceClassification.from_pretrained(shutil.copytree("out", "first"))
    run(reward, WHOLE + flags + "--max_steps 9")

    train, _ = data.prompt_datasets("pairs", tokenizer, split="0,1,0", phase=2, max_seq_len=32, as_chat=True)
    scores = torch.tensor([[model(torch.tensor(ids)[None]).logits.item() for ids in pair.values()] for pair in train])
    reported = [lab.metrics("out", name)[-1] for name in ("chosen_reward", "rejected_reward")]
    assert scores.mean(0).tolist() == pytest.approx(reported, abs=1e-4)
    assert reported[0] > reported[1] + 0.5


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_dpo_loss_is_trls(run, lab, ws, kind):
    # The first loss is always log 2, so the second is compared, on the model of the first step.
    tokenizer = save_model(kind)
    flags = WHOLE + "--learning_rate 1e-2 --lr_scheduler_type constant --beta 0.3 --output_dir out "
    run(dpo, flags)
    policy = AutoModelForCausalLM.from_pretrained(shutil.copytree("out", "first"))
    run(dpo, flags + "--max_steps 2")

    reference, config = AutoModelForCausalLM.from_pretrained("model"), trl.DPOConfig(**TRAINER, beta=0.3)
    trainer = trl.DPOTrainer(policy, reference, config, train_dataset=rows_for_trl(ws), processing_class=tokenizer)
    theirs = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset))).item()
    assert theirs < 0.6
    assert lab.metrics("out") == pytest.approx([math.log(2), theirs], abs=1e-5)


def test_packing_changes_no_loss(run, lab):
    train, _ = data.prompt_datasets("pairs", save_model("opt"), split="0,1,0", phase=2, max_seq_len=32)
    rows = len(PairRows(train, 64))
    assert rows < 24
    for recipe in (reward, dpo):
        flags = WHOLE + "--max_steps 2 --learning_rate 1e-3 "
        run(recipe, flags + f"--output_dir {recipe.__name__}")
        run(recipe, flags + f"--output_dir {recipe.__name__}.packed --pack --per_device_train_batch_size {rows}")
        for key in ("loss", "grad_norm", "tokens", "accuracy"):
            assert lab.metrics(f"{recipe.__name__}.packed", key) == pytest.approx(
                lab.metrics(recipe.__name__, key), rel=1e-3
            )


def test_sharding_changes_no_loss_and_resuming_no_bit(lab):
    flags = PAIRS + "--pack --per_device_train_batch_size 2 --per_device_eval_batch_size 3 --learning_rate 1e-2 "
    adapters = "--lora_dim 2 --lora_alpha 8 --only_optimize_lora --lora_learning_rate 0.05 "
    cases = {
        "reward": "reward " + flags,
        "reward_lora": "reward " + flags + adapters + "--zero_stage 3",
        "dpo": "dpo " + flags + "--dropout 0.1 --zero_stage 3",
        "dpo_lora": "dpo " + flags + adapters + "--zero_stage 3",
    }
    others = {"reward_ddp": "reward " + flags + adapters, "dpo_ddp": "dpo " + flags + adapters}
    others["reward_zero"] = cases["reward_lora"] + " --deepspeed"
    others["dpo_zero"] = cases["dpo_lora"] + " --deepspeed"
    results = lab.run(2, **cases, **others, **{f"{name}_again": (each, (name, 2)) for name, each in cases.items()})
    for name in cases:
        assert "resuming from" in getattr(results, f"{name}_again").said
        assert lab.metrics(f"{name}_again") == lab.metrics(name)[2:], name
        assert lab.weights(f"{name}_again") == lab.weights(name), name
    for name in ("reward", "dpo"):
        assert lab.metrics(f"{name}_ddp") == pytest.approx(lab.metrics(f"{name}_lora"), abs=1e-5)
        assert lab.metrics(f"{name}_zero") == pytest.approx(lab.metrics(f"{name}_lora"), abs=1e-5)
        before, after = lab.metrics(name, file="eval")
        assert after < before - 0.05
    assert lab.metrics("dpo", "accuracy", "eval") == [0, 1]
    # The last batch of 7 pairs leaves one rank without any.
    assert lab.metrics("dpo_lora", file="eval")[0] == pytest.approx(math.log(2))

    base = transformers.AutoModelForSequenceClassification.from_pretrained("opt", num_labels=1, pad_token_id=0)
    adapted, ids = peft.PeftModel.from_pretrained(base, "reward_lora/adapter"), torch.arange(3, 19)[None]
    merged = AutoModelForSequenceClassification.from_pretrained("reward_lora")
    assert torch.allclose(adapted(input_ids=ids).logits, merged(input_ids=ids).logits, atol=1e-5)
