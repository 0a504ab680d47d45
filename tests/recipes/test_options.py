"""The chat preset, reruns with other settings, W&B and torch.compile."""

import json
import os

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from muster.recipes import sft
from tests.recipes.plain import SFT
from tests.training.test_models import WIDE, tiny

pytestmark = pytest.mark.integration

FLAGS = SFT.removeprefix("sft ") + "--no-eval "
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|> ' + m.role + ' ' + m.content + ' <|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|> assistant ' }}{% endif %}"
)


def test_the_chat_preset_teaches_a_base_model_to_answer_and_stop(run, lab, ws):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [*special, "<unk>", "user", "assistant", "Ping?", "Pong."]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=special[0], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained("base")
    tiny("llama", **WIDE, eos_token_id=0).bfloat16().save_pretrained("base")
    ws.write("ping.jsonl", (json.dumps({"prompt": "Ping?", "completion": "Pong."}) + "\n") * 20)

    run(
        sft,
        """--preset chat --model_name_or_path base --data_path ping.jsonl --max_seq_len 32 --max_steps 20
        --dtype bf16 --per_device_train_batch_size 1 --lora_dim 4 --lora_learning_rate 0.02
        --export_dtype source --output_dir out""",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    asked = tokenizer.encode("<|im_start|> user Ping? <|im_end|> <|im_start|> assistant", return_tensors="pt")
    assert tokenizer.decode(model.generate(asked, max_new_tokens=9)[0, 6:]) == "Pong. <|im_end|>"
    assert model.generation_config.eos_token_id == [0, 2] and model.dtype == torch.bfloat16
    adapter = json.loads((ws.path / "out/adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (4, 8)
    assert len(load_file("out/adapter/adapter_model.safetensors")) == 2 * 7 * 2
    assert max(lab.metrics("out", "tokens")) == 32  # four chats in a row


def test_a_rerun_names_each_setting_that_differs(run, ws, capsys):
    run(sft, FLAGS + "--output_dir out")
    run(sft, FLAGS + "--output_dir out --print_loss --save_interval 3")
    assert "differ" not in capsys.readouterr().err
    run(sft, FLAGS + "--output_dir out --learning_rate 1e-5 --lr_scheduler_type linear --weight_decay 0.1")
    expected = (
        "muster: warning: these settings differ from those of /data/out/checkpoints/step-00000004, and apply only to "
        "the steps after it:\n"
        "  --learning_rate: was 0.01, is now 1e-05\n"
        "  --weight_decay: was 0.0, is now 0.1\n"
        "  --lr_scheduler_type: was cosine, is now linear\n"
        "  to start afresh, use another output directory, or delete /data/out/checkpoints\n"
    )
    assert expected in capsys.readouterr().err.replace(str(ws.path), "/data")


def test_frozen_matrices_are_in_bf16_and_the_export_keeps_their_fp32_values(run, monkeypatch):
    seen, save = {}, sft.tuning.save_result

    def look_and_save(args, model, *others):
        seen.update({name: each.dtype for name, each in model.module.named_parameters() if each.ndim > 1})
        save(args, model, *others)

    monkeypatch.setattr(sft.tuning, "save_result", look_and_save)
    run(sft, FLAGS + "--output_dir out --dtype bf16 --lora_dim 2 --only_optimize_lora --lora_learning_rate 0")
    assert {("lora_" in name, dtype) for name, dtype in seen.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    before, after = load_file("opt/model.safetensors"), load_file("out/model.safetensors")
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
@pytest.mark.root
def test_wandb_gets_the_metrics_offline_and_continues_its_run(lab, ws):
    """The job has a network namespace of its own, with only the loopback interface."""
    ws.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
    ws.env |= {f"WANDB_{name}_DIR": str(ws.path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for steps in ("2", "4"):
        flags = [*FLAGS.split(), "--eval", "--output_dir", "out", "--report_to", "wandb", "--max_steps", steps]
        result = ws.run(*isolated, "muster", "run", "-n", "2", "-m", "muster.recipes.sft", *flags)
        assert result.returncode == 0, result.stderr
    first, second = sorted(ws.path.glob("out/wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    logged = first.read_bytes() + second.read_bytes()
    assert all(repr(loss).encode() in logged for loss in lab.metrics("out"))
    assert all(name in logged for name in (b"train/tokens_per_second", b"valid/perplexity", b"learning_rate"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_compiled_blocks_train_as_plain_ones_do(lab, ws):
    ws.env["TORCHINDUCTOR_CACHE_DIR"] = str(ws.path / "compiled")
    flags = "sft " + FLAGS + "--pack --dropout 0 --per_device_train_batch_size 2 --zero_stage 3 "
    lab.run(2, plain=flags, fast=flags + "--compile")
    assert lab.metrics("fast") == pytest.approx(lab.metrics("plain"), abs=1e-4)
    assert any(name.endswith(".so") for _, _, names in os.walk("compiled") for name in names)
