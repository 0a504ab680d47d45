"""DeepSpeed-Chat's own three steps, under `muster deepspeed`, with the changes that docs/guides/deepspeed.md lists."""

import math
import re
import shutil

import pytest
import torch

pytestmark = pytest.mark.slow

EDITS = {
    r"(from dschat\.utils\.data\.data_utils import .*create_prompt_dataset.*)": (
        r"\1\nfrom muster.data import create_prompt_dataset"
    ),
    # For transformers 5.
    r"transformers\.modeling_utils import no_init_weights": "transformers.initialization import no_init_weights",
    r"tokenizer\.save_vocabulary\(": "tokenizer.save_pretrained(",
    # On a CPU, DeepSpeed would spend minutes compiling these two.
    r"else FusedAdam": "else torch.optim.AdamW",
    r"(?m)^import deepspeed$": 'import deepspeed\ndeepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False',
}
COMMON = "--data_path pairs --data_split 1,1,1 --dtype bf16 --seed 1 --deepspeed "
TUNING = "--model_name_or_path opt --max_seq_len 32 --per_device_train_batch_size 2 "
STEPS = {
    "step1_supervised_finetuning": TUNING + "--zero_stage 2 --output_dir actor",
    "step2_reward_model_finetuning": TUNING + "--num_padding_at_beginning 0 --output_dir critic",
    "step3_rlhf_finetuning": """--actor_model_name_or_path actor --critic_model_name_or_path critic
        --num_padding_at_beginning 0 --max_prompt_seq_len 16 --max_answer_seq_len 8 --num_warmup_steps 0
        --per_device_generation_batch_size 4 --per_device_training_batch_size 4 --actor_learning_rate 1e-2
        --actor_zero_stage 2 --critic_zero_stage 2 --output_dir rlhf""",
}


def test_each_step_trains_on_the_result_of_those_before(lab, ws, deepspeed_chat):
    checkout = shutil.copytree(deepspeed_chat, ws.path / "checkout")
    for path in checkout.rglob("*.py"):
        text = path.read_text()
        for pattern, replacement in EDITS.items():
            text = re.sub(pattern, replacement, text)
        path.write_text(text)
    ws.env["PYTHONPATH"] = str(checkout)

    for step, flags in STEPS.items():
        script = f"checkout/training/{step}/main.py"
        assert "from muster.data import" in (ws.path / script).read_text()
        result = ws.muster("deepspeed", "--num_gpus", "2", script, *(COMMON + flags).split())

    losses = re.findall(r"Actor Loss: (\S+) \| Critic Loss: (\S+)", result.stdout)
    assert len(losses) == 2 and all(math.isfinite(float(loss)) for pair in losses for loss in pair), result.stdout
    before, after = (torch.load(f"{name}/pytorch_model.bin") for name in ("actor", "rlhf/actor"))
    assert before.keys() == after.keys() and any(not torch.equal(before[name], after[name]) for name in before)
