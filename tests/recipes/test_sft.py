import math
import os
import shutil

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from muster import data
from muster.errors import UsageError
from muster.recipes import sft
from tests.recipes import plain
from tests.recipes.plain import SFT
from tests.training.test_models import SMALL, WIDE, tiny

pytestmark = pytest.mark.integration

load = AutoModelForCausalLM.from_pretrained


def test_every_stage_and_engine_trains_as_a_plain_loop_does(lab, ws):
    ws.env["TORCH_EXTENSIONS_DIR"] = str(ws.path / "compiled")
    flags = SFT + "--dropout 0 --weight_decay 0.1 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    cases = {f"torch{stage}": flags + f"--zero_stage {stage} --per_device_eval_batch_size 3" for stage in (0, 2, 3)}
    cases |= {f"deepspeed{stage}": flags + f"--zero_stage {stage} --deepspeed" for stage in (0, 2, 3)}
    results = lab.run(2, **cases)

    train, valid = data.prompt_datasets("chats", AutoTokenizer.from_pretrained("opt"), split="1,0,0", max_seq_len=32)
    model, rates = load("opt"), [1e-2 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    losses, norms = plain.train(model, data.Loader(train, 8, 1234), rates, decay=0.1, betas=(0.9, 0.95), clip=1)
    held_out = model(**valid.collate(list(valid))).loss.item()
    for name in cases:
        assert lab.metrics(name) == pytest.approx(losses, abs=1e-5), name
        assert lab.metrics(name, "grad_norm") == pytest.approx(norms, rel=1e-4), name
        assert lab.metrics(name, file="eval")[-1] == pytest.approx(held_out, abs=1e-5), name
        assert plain.same_logits(load(name), model), name
    assert "(DDP, fp32)" in results.torch0.said and "(FSDP2, fp32)" in results.torch3.said
    assert "DeepSpeed ZeRO 3" in results.deepspeed3.said
    assert not list(ws.path.glob("compiled/**/*.so"))
    result = load("torch3")
    assert result.lm_head.weight is result.get_input_embeddings().weight


def test_lora_packing_and_deepspeed_chats_own_line(lab, ws):
    line = """sft --data_path chats chats --data_split 2,4,4 --model_name_or_path opt --per_device_train_batch_size 8
        --max_seq_len 512 --learning_rate 1e-3 --weight_decay 0.1 --num_train_epochs 2 --lr_scheduler_type cosine
        --zero_stage 0 --lora_dim 128 --lora_module_name decoder.layers. --only_optimize_lora --deepspeed
        --local_rank=0 --data_output_path /nowhere --compute_fp32_loss --enable_tensorboard --print_loss"""
    whole = SFT + "--dropout 0 --max_steps 1 --no-eval --answers_only --per_device_train_batch_size "
    train, _ = data.prompt_datasets("chats", AutoTokenizer.from_pretrained("opt"), split="1,0,0", max_seq_len=32)
    results = lab.run(
        1,
        line=line,
        lora=SFT
        + "--lora_dim 4 --lora_alpha 64 --only_optimize_lora --lora_learning_rate 0.05 --gradient_checkpointing",
        wrong=SFT + "--lora_dim 4 --lora_module_name transformer.h.",
        padded=whole + "96",
        packed=whole + f"{len(data.pack(train, 32))} --pack",
        grown=SFT + "--add_eot_token --eot_token <end> --lora_dim 2",
        unevaluated=(SFT + "--add_eot_token --eot_token <end> --lora_dim 2", ("grown", 4)),
    )

    assert results.line.error is None and lab.metrics("line", "step") == list(range(1, 11))
    assert list(ws.path.glob("step1_tensorboard/events.*"))
    adapted = peft.PeftModel.from_pretrained(load("opt"), "lora/adapter")
    assert plain.same_logits(load("lora"), adapted) and not plain.same_logits(load("lora"), load("opt"))
    assert torch.equal(load("lora").lm_head.weight, load("opt").lm_head.weight)
    assert "matches no layer" in results.wrong.error and "model.decoder.layers." in results.wrong.error
    for key in ("loss", "grad_norm", "tokens"):
        assert lab.metrics("packed", key) == pytest.approx(lab.metrics("padded", key), rel=1e-5)
    assert AutoTokenizer.from_pretrained("grown").encode("<end>")[0] < load("grown").config.vocab_size
    # A job that died in its last evaluation has only that left to do.
    assert lab.metrics("grown", "step", "eval") == [0, 4] and lab.metrics("unevaluated", "step", "eval") == [4]
    assert lab.metrics("unevaluated", file="eval") == lab.metrics("grown", file="eval")[1:]


def test_a_multimodal_model_trains_on_text_alone(lab):
    text = SMALL | WIDE | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    vision = SMALL | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
    tokenizer = transformers.AutoTokenizer.from_pretrained("opt")
    config = transformers.Gemma3Config(text_config=text | {"vocab_size": len(tokenizer)}, vision_config=vision)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("gemma")
    tokenizer.save_pretrained("gemma")
    flags = "--model_name_or_path gemma --max_steps 2 --no-eval --per_device_train_batch_size 2 "
    results = lab.run(
        2,
        packed=SFT + flags + "--lora_dim 2 --lora_module_name . --pack",
        reward="reward " + plain.PAIRS + flags,
        dpo="dpo " + plain.PAIRS + flags,
    )
    assert [len(lab.metrics(name)) for name in ("packed", "reward", "dpo")] == [2, 2, 2]
    assert "needs a dense mask" in results.packed.said  # the window is in the config of the text model
    trained, source = load("packed").state_dict(), load("gemma").state_dict()
    changed = [name for name in source if not torch.equal(trained[name], source[name])]
    assert changed and not [name for name in changed if "vision" in name]


def test_what_a_mixture_of_experts_does_not_get_is_said(run, capsys):
    tiny("mixtral", **WIDE, output_router_logits=True).save_pretrained("mixture")
    AutoTokenizer.from_pretrained("opt").save_pretrained("mixture")
    flags = SFT.removeprefix("sft") + "--model_name_or_path mixture --max_steps 1 --no-eval --output_dir out "
    run(sft, flags + "--lora_dim 2 --lora_module_name . --only_optimize_lora")
    said = capsys.readouterr().err
    assert "they get no adapters and stay frozen" in said and "does not add the router's load-balancing loss" in said
    with pytest.raises(UsageError, match="holds a LoRA adapter, and no model"):
        run(sft, flags + "--model_name_or_path out/adapter")
    shutil.rmtree("out/checkpoints")
    run(sft, flags)
    assert not os.listdir("out/adapter")
