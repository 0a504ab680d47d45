import hashlib
import json
import shutil
import signal
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.recipes.plain import PRETRAIN, SFT, SUMMARIZE
from tests.support.harness import wait_until

pytestmark = pytest.mark.integration

LONG = [*PRETRAIN.split()[1:], "--train-iters", "45", "--save-interval", "1", "--eval-iters", "0"]


def test_a_resumed_run_is_bit_for_bit_an_unbroken_one_with_dropout_on(lab, ws):
    small = "--per_device_train_batch_size 2 --no-eval "
    cases = {
        "ddp": SFT + small,
        "lora": SFT + small + "--zero_stage 3 --lora_dim 2 --only_optimize_lora --dtype bf16",
        "zero": SFT + small + "--zero_stage 2 --deepspeed --dtype bf16 --weight_decay 0.1",
        "t5_run": SUMMARIZE + "--no-run_validation",
    }
    results = lab.run(3, **cases, **{f"{name}_again": (flags, (name, 2)) for name, flags in cases.items()})
    for name in cases:
        assert "resuming from" in getattr(results, f"{name}_again").said
        assert lab.metrics(f"{name}_again") == lab.metrics(name)[2:], name
        assert lab.weights(f"{name}_again") == lab.weights(name), name

    weights, tokens = lab.weights("ddp"), lab.metrics("ddp", "tokens")
    shard = next((ws.path / "ddp/checkpoints/step-00000004").glob("*.distcp"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    (ws.path / "fewer.json").write_text(json.dumps(json.loads((ws.path / "chats/train.json").read_text())[:50]))
    model = AutoModelForCausalLM.from_pretrained("opt")
    torch.nn.init.constant_(model.model.decoder.final_layer_norm.weight, torch.nan)
    model.save_pretrained("broken")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (ws.path / "broken" / name).write_bytes((ws.path / "opt" / name).read_bytes())
    forget_flags(shutil.copytree("ddp/checkpoints/step-00000002", ws.path / "unrecorded/checkpoints/step-00000002"))
    results = lab.run(
        2,
        ddp=SFT + small + "--zero_stage 3",
        other_data=(SFT + small + "--data_path fewer.json", ("ddp", 2)),
        other_model=(SFT + small + "--model_name_or_path broken", ("ddp", 2)),
        not_finite=SFT + small + "--model_name_or_path broken",
        shorter=(SFT + small + "--max_seq_len 12", ("ddp", 2)),
        unrecorded=SFT + small,
        few=SFT + "--per_device_train_batch_size 49",
    )
    assert "skipping the damaged checkpoint" in results.ddp.said and "does not match its checksum" in results.ddp.said
    assert lab.metrics("ddp", "step") == [1, 2, 3, 4] and lab.metrics("ddp", "tokens") == tokens
    assert lab.weights("ddp") != weights  # the same samples, but other ranks' dropout
    assert (
        "the data set has changed" in results.other_data.error and "rows: was 96, is now 45" in results.other_data.error
    )
    assert "the model has changed" in results.other_model.error and "weights: was " in results.other_model.error
    assert "the loss is nan at step 1" in results.not_finite.error
    assert "--max_seq_len: was 32, is now 12" in results.shorter.error
    assert lab.metrics("unrecorded", "step") == [3, 4]
    assert "96 samples to train on, too few for a batch of 98" in results.few.error


def forget_flags(checkpoint):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["sha256"]
    about = manifest["identity"]["data set"]
    manifest["identity"]["data set"] = {name: about[name] for name in ("rows", "fingerprint", "seed")}
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.slow
def test_kills_and_preemptions_change_nothing(lab, ws):
    def start(*launcher):
        return ws.start(*launcher, "-m", "muster.recipes.pretrain", *LONG, "--save", "broken")

    def reach(step):
        wait_until(
            lambda: (
                (ws.path / "broken/metrics.jsonl").exists()
                and (ws.path / "broken/metrics.jsonl").read_text().count("\n") >= step
            ),
            200,
        )

    ws.muster("run", "-n", "2", "-m", "muster.recipes.pretrain", *LONG, "--save", "whole", "--save-interval", "100")
    job = start("muster", "run", "-n", "2", "--max-restarts", "3")
    for step in (4, 12):  # there is a save at every step, so these fall during one
        reach(step)
        ranks = [
            each for each in ws.processes() if "muster.recipes.pretrain" in each.cmdline() and each.num_threads() > 6
        ]
        ranks[-1].kill()
    reach(20)
    job.send_signal(signal.SIGUSR1)
    stdout, stderr = job.communicate(timeout=200)
    assert job.returncode == 138, stderr
    assert (ws.why()["cause"]["kind"], ws.why()["attempts"]) == ("preempted", 3)
    stopped = lab.metrics("broken", "step")[-1]
    assert f"stopped at step {stopped}, saved" in stdout

    job = start("torchrun", "--standalone", "--nproc-per-node", "2")
    reach(stopped + 2)
    job.terminate()
    stdout, _ = job.communicate(timeout=200)
    assert f"step-{stopped:08}" in stdout and ", saved" in stdout

    ws.muster("run", "-n", "2", "-m", "muster.recipes.pretrain", *LONG, "--save", "broken", "--save-interval", "100")
    assert lab.metrics("broken") == lab.metrics("whole")
    assert lab.weights("broken") == lab.weights("whole")
    assert len(list((ws.path / "broken/checkpoints").glob("step-*"))) == 2


@pytest.mark.root
def test_a_full_disk_loses_no_checkpoint(lab, ws):
    lab.run(1, first=PRETRAIN + "--exit-interval 2")
    kept = sum(path.stat().st_size + 4096 for path in (ws.path / "first/checkpoints").rglob("*"))
    command = " ".join(
        ["muster run -n 2 -m muster.recipes.pretrain --save small", *PRETRAIN.split()[1:], "--save-interval 1"]
    )
    script = f"""
        mkdir small && mount -t tmpfs -o size={kept * 5 // 4} none small && cp -r first/checkpoints small || exit 9
        {command}; echo "exit $?"; ls small/checkpoints
        diff -r -x '.generation-*' first/checkpoints small/checkpoints && echo unchanged
    """
    result = ws.run("unshare", "--mount", "bash", "-c", script, stderr=subprocess.STDOUT)
    assert "warning: cannot save the checkpoint of step 3" in result.stdout, result.stdout
    assert "gave up: cannot save the checkpoint of step 4" in result.stdout, result.stdout
    assert result.stdout.endswith("exit 1\nstep-00000002\nunchanged\n")
