"""The cases, most important first. An expectation that only a GPU can meet is under `trial.on_gpu`."""

import json
import shutil
import sys
import threading
import time

from tests.gpu.harness import MUSTER, ROOT, OutOfTime, Skip

CASES = []
HANG = ("--hang-warn=4", "--hang-timeout=15")
PACKAGES = "torch transformers tokenizers accelerate peft deepspeed torchao triton numpy pyarrow tqdm fsspec".split()  # noqa: SIM905
_RELAXED_CAPTURE = 2


def case(phase):
    """Cases of the phase "together" share the GPU with each other. The others run one at a time."""

    def register(function):
        function.phase = phase
        CASES.append(function)
        return function

    return register


def python(trial, code, *args):
    """Runs the code, and returns the JSON on its last line."""
    result = trial.run(sys.executable, "-c", code, *args)
    if result.code:
        raise RuntimeError("".join(result.stderr.strip().splitlines()[-1:]))
    return json.loads(result.stdout.splitlines()[-1])


VERSIONS = """
import importlib.metadata, importlib.util, json, sys, torch
def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(name) else None
packages = {name: version(name) for name in sys.argv[1:]} | {"cuda": torch.version.cuda, "hip": torch.version.hip}
gpus = [str(torch.cuda.get_device_properties(i)) for i in range(torch.cuda.device_count() * torch.cuda.is_available())]
if gpus and torch.distributed.is_nccl_available():
    packages["nccl"] = str(torch.cuda.nccl.version())
print(json.dumps([packages, gpus]))
"""


@case("versions")
def versions(trial):
    trial.machine.packages, trial.machine.gpus = python(trial, VERSIONS, *PACKAGES)
    trial.expect(trial.machine.gpus or not trial.on_gpu, "torch.cuda.is_available() to be true")
    trial.muster("--version")
    for command in (["git", "-C", str(ROOT), "describe", "--always", "--dirty"], ["nvidia-smi"]):
        if shutil.which(command[0]):
            trial.run(*command)


@case("connect")
def two_ranks(trial):
    """Finds a way to have two ranks in one NCCL group, which most of the hangs need."""
    ways, end = ["two_gpus"] * (len(trial.machine.gpus) > 1) + ["host_ids", "multi_rank"], trial.deadline
    for number, way in enumerate(ways):
        trial.deadline = min(end, time.monotonic() + (end - time.monotonic()) / min(len(ways) - number, 2))
        try:
            job = trial.start_scenario("connect", env={"SCENARIO_SHARING": way, "NCCL_DEBUG": "INFO"})
            if trial.finish(job).code == 0:
                trial.machine.sharing = way
                return
        except OutOfTime:
            trial.close()
    trial.expect(False, f"one of {ways} to connect two ranks")


# Hangs


def expect_hang(trial, job, ranks):
    trial.expect(trial.has_record("staged"), "the script to reach its fault")
    trial.expect(job.cause.get("kind") == "hang", f"a hang, not {job.cause.get('summary')!r}")
    if ranks is not None:
        trial.expect(job.cause.get("ranks") == ranks, f"the blame on {ranks}, not {job.cause.get('ranks')}")


def expect_success(trial, job):
    trial.expect(job.code == 0, f"success, not exit code {job.code}: {job.stderr.strip()[-300:]}")


@case("together")
def hang_when_the_watchdog_aborts(trial):
    # By default the watchdog waits for a minute between its timeout and the abort.
    job = trial.scenario("absent_rank_with_timeout", HANG[0], env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"})
    expect_hang(trial, job, [1])


@case("together")
def hang_of_an_absent_rank(trial):
    job = trial.scenario("absent_rank", *HANG)
    expect_hang(trial, job, [1])
    trial.expect("all_reduce #4" in job.stderr, "the collective's number, from the flight recorder")
    trial.expect("entries" in json.dumps(trial.record("dump")), "a raw dump")


@case("together")
def hang_in_the_start_up(trial):
    expect_hang(trial, trial.scenario("absent_at_start", *HANG), [1])
    before, after = trial.record("staged"), trial.record("dump")
    trial.notes["cores_of_rank_0"] = (after["cpu_seconds"] - before["cpu_seconds"]) / (after["at"] - before["at"])


@case("together")
def hang_in_a_pipeline(trial):
    # gloo does not record its sends and receives.
    expect_hang(trial, trial.scenario("absent_stage", *HANG), [1] if trial.on_gpu else None)


@case("together")
def hang_of_a_stuck_gpu(trial):
    job = trial.scenario("stuck_device", *HANG)
    expect_hang(trial, job, None)
    if trial.on_gpu:
        trial.expect(job.cause.get("ranks") not in ([0], [1]), "no one rank to be blamed, since both had entered")
        trial.expect("network" in job.stderr, "a GPU or the network to be called suspect")


@case("together")
def no_hang_after_an_uneven_gather(trial):
    job = trial.scenario("alone_after_uneven_gather", HANG[0])
    expect_success(trial, job)
    trial.expect("rank 0 waits in" not in job.stderr, "no finished collective to be taken for unfinished")


@case("together")
def hang_without_the_recorder(trial):
    off = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}
    expect_hang(trial, trial.scenario("absent_rank", *HANG, env=off), [1])


@case("together")
def hang_with_blocking_wait(trial):
    expect_hang(trial, trial.scenario("absent_rank", *HANG, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}), [1])


@case("together")
def hang_of_a_stuck_gpu_with_timing(trial):
    expect_hang(trial, trial.scenario("stuck_device", *HANG, env={"TORCH_NCCL_ENABLE_TIMING": "1"}), [1])


@case("together")
def stacks_during_a_graph_capture(trial):
    process = trial.start_scenario("graph_capture", ranks=1)
    trial.wait_until(lambda: trial.has_record("capturing") or process.poll() is not None)
    answers = [trial.muster("stacks").stdout for _ in range(3)]
    (trial.folder / "stacks-taken").touch()
    expect_success(trial, trial.finish_job(process))
    trial.expect(any("await_stacks" in each for each in answers), "`muster stacks` to answer during the capture")
    hooked = trial.record("with-hook")
    trial.expect(isinstance(hooked["result"], dict) and hooked["result"]["entries"], f"the hook to dump: {hooked}")
    if trial.on_gpu:
        trial.expect(trial.record("with-stacks")["replayed"], "the capture to survive `muster stacks`")
        trial.expect(hooked["replayed"], "the capture to survive an event's query after the hook's dump")
        trial.expect(hooked["result"]["mode"] == _RELAXED_CAPTURE, "the hook to relax its thread's capture mode")
        trial.notes["the_hooks_call_is_needed"] = not trial.record("without-hook")["replayed"]


# The warm start, errors and compilation

FIRST_STEP = """
import json, os
{first}
import torch
from transformers import Trainer
torch.cuda.is_available()
ones = torch.ones(64, 64, device=os.environ["SCENARIO_DEVICE"])
print("sum", (ones @ ones).sum().item())
"""


def first_step(trial, *flags, first=""):
    trial.needs("transformers")
    (trial.folder / "train.py").write_text(FIRST_STEP.format(first=first))
    job = trial.muster("run", "-n", "2", *flags, "train.py")
    expect_success(trial, job)
    trial.expect(job.stdout.count(f"sum {64.0**3}") == 2, "the matmul's result from both ranks")
    return next((line for line in job.stderr.splitlines() if " start" in line), "")


@case("together")
def warm_start(trial):
    trial.notes["line"] = line = first_step(trial)
    trial.expect("warm start: imported torch" in line, f"torch to be preloaded: {line}")
    trial.expect("itself" not in line or trial.machine.packages["torchao"], f"all to be preloaded: {line}")


def expect_error(trial, scenario, kind, text):
    job = trial.scenario(scenario, ranks=1)
    trial.expect(job.code and job.cause.get("ranks") == [0], "rank 0 to fail")
    if trial.on_gpu:
        trial.expect(job.cause.get("kind") == kind, f"the kind {kind}, not {job.cause.get('kind')}")
        trial.expect(text in job.cause.get("summary", ""), f"{text!r} in the summary")
        trial.expect(job.cause.get("hint"), "a hint")


@case("together")
def losses_are_read_without_waiting(trial):
    job = trial.scenario("reported_losses", ranks=1)
    trial.expect(job.code == 0, "the job to succeed")
    trial.expect("the loss became nan at step 2" in "".join(job.verdict["warnings"]), "a warning about step 2")
    trial.notes["seconds"] = seconds = trial.record("seconds")
    trial.expect(seconds < 0.5, f"muster.progress not to wait for the GPU, but it took {seconds:.2f} s")


@case("together")
def out_of_memory(trial):
    expect_error(trial, "out_of_memory", "out-of-memory", "out of memory")


@case("together")
def device_side_assert(trial):
    expect_error(trial, "device_assert", "exception", "device-side assert")


@case("together")
def invalid_device(trial):
    expect_error(trial, "missing_device", "exception", "invalid device ordinal")


@case("together")
def compilation_is_no_stall(trial):
    if trial.on_gpu:
        trial.needs("triton")
    caches = {name: str(trial.folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    process = trial.start_scenario("compile_model", "--hang-warn=6", ranks=1, env=caches)
    trial.wait_until(lambda: trial.has_record("compiling") or process.poll() is not None)
    while process.poll() is None:
        trial.muster("stacks")
        time.sleep(1)
    job = trial.finish_job(process)
    expect_success(trial, job)
    trial.expect("no progress" not in job.stderr, "no report of a stall")


# Recipes

_making_stock = threading.Lock()
STOCK = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from tests.recipes.stock import make_stock
make_stock(pathlib.Path(sys.argv[2]))
print("null")
"""
SFT = """sft --model_name_or_path opt --data_path chats --data_split 1,0,0 --max_seq_len 32 --learning_rate 1e-2
    --per_device_train_batch_size 4 --max_steps 20 --save_interval 10 --dtype bf16 --output_dir out """
PAIRS = """ --model_name_or_path opt --data_path pairs --data_split 0,1,0 --max_seq_len 32 --learning_rate 1e-2
    --per_device_train_batch_size 4 --max_steps 20 --save_interval 10 --dtype bf16 --output_dir out """
SUMMARIZE = """summarize --model_name t5 --data_path wikihowAll.csv --split 90,10 --max_steps 20 --save_interval 10
    --dtype bf16 --output_dir out """
PRETRAIN = """pretrain --data-path a_text_document --split 90,10,0 --num-layers 2 --hidden-size 64 --seq-length 16
    --num-attention-heads 4 --micro-batch-size 4 --train-iters 20 --lr 1e-2 --eval-iters 1 --bf16 --save out """


def train(trial, command, *packages):
    """Runs a recipe on tiny models, and returns the loss of each step so far."""
    trial.needs("transformers", "tokenizers", "numpy", "tqdm", *packages)
    with _making_stock:
        if not trial.machine.stock:
            (stock := trial.folder / "stock").mkdir()
            python(trial, STOCK, str(ROOT), str(stock))
            trial.machine.stock = stock
    for path in trial.machine.stock.iterdir():
        if path.name != "cache" and not (trial.folder / path.name).exists():
            (trial.folder / path.name).symlink_to(path)
    recipe, *flags = command.split()
    job = trial.muster("run", "-n", "1", "-m", f"muster.recipes.{recipe}", *flags)
    expect_success(trial, job)
    return [json.loads(line)["loss"] for line in (trial.folder / "out" / "metrics.jsonl").read_text().splitlines()]


def expect_learning(trial, losses):
    trial.expect(len(losses) == 20 and sum(losses[-5:]) < sum(losses[:5]), f"20 losses that fall: {losses}")


def expect_same_after_resume(trial, command, *packages):
    whole = train(trial, command, *packages)
    expect_learning(trial, whole)
    shutil.rmtree(trial.folder / "out" / "checkpoints" / "step-00000020")
    resumed = train(trial, command, *packages)
    trial.expect("resum" in (trial.commands[-1]["stdout"] + trial.commands[-1]["stderr"]).lower(), "a resume")
    is_close = len(resumed) == len(whole) and all(abs(a - b) < 0.05 for a, b in zip(whole, resumed, strict=True))
    trial.expect(is_close, f"the same losses after a resume: {whole}, {resumed}")


@case("together")
def pretrain_with_a_stop(trial):
    trial.expect(len(train(trial, PRETRAIN + "--exit-interval 10")) == 10, "a stop after 10 steps")
    expect_learning(trial, train(trial, PRETRAIN))


@case("together")
def a_slow_gpu_blames_no_other_rank(trial):
    job = trial.scenario("slow_device")
    expect_success(trial, job)
    trial.notes["said"] = said = [line for line in job.stderr.splitlines() if line.startswith("muster: rank")]
    trial.expect(not any(line.startswith("muster: rank 0") for line in said), "rank 0 not to be called slow")


@case("together")
def all_reduce_of_the_hardware_check(trial):
    expect_success(trial, trial.scenario("timed_all_reduce"))
    trial.expect(trial.record("result").get("bandwidth"), f"a bandwidth: {trial.record('result')}")


@case("together")
def sft_with_a_resume(trial):
    expect_same_after_resume(trial, SFT, "peft")


@case("together")
def summarize_with_a_resume(trial):
    expect_same_after_resume(trial, SUMMARIZE, "pyarrow")


@case("together")
def warm_start_with_torchao(trial):
    trial.needs("torchao")
    trial.notes["line"] = line = first_step(trial, first="from transformers import PreTrainedModel")
    trial.expect("warm start: imported" in line and "torch" in line.replace("torchao", ""), f"torch preloaded: {line}")


@case("together")
def sft_with_packing_and_lora(trial):
    flags = "--pack --lora_dim 4 --lora_module_name decoder.layers. --only_optimize_lora"
    expect_learning(trial, train(trial, SFT + flags, "peft"))


@case("together")
def reward_with_a_resume(trial):
    expect_same_after_resume(trial, "reward" + PAIRS + "--pack", "peft")


@case("together")
def dpo_with_a_resume(trial):
    expect_same_after_resume(trial, "dpo" + PAIRS + "--offload_reference_model", "peft")


@case("together")
def sft_with_varlen_attention_and_mfu(trial):
    expect_learning(trial, train(trial, SFT + "--pack --varlen_attention --dropout 0", "peft"))
    said = trial.commands[-1]["stdout"] + trial.commands[-1]["stderr"]
    trial.notes["mfu"] = "MFU" in said
    trial.expect("--varlen_attention has no effect" not in said or not trial.on_gpu, "the kernel to be used")


@case("together")
def sft_compiled_in_tf32(trial):
    trial.needs(*(["triton"] if trial.on_gpu else []))
    expect_learning(trial, train(trial, SFT + "--pack --compile --dtype fp32 --tf32 --no-eval", "peft"))


@case("together")
def sft_with_offload(trial):
    expect_learning(trial, train(trial, SFT + "--zero_stage 3 --offload", "peft"))


@case("together")
def sft_with_deepspeed(trial):
    expect_learning(trial, train(trial, SFT + "--zero_stage 2 --deepspeed", "peft", "deepspeed"))


@case("together")
def cold_start(trial):
    line = first_step(trial, "--cold")
    trial.expect("cold" in line, f"a cold start: {line}")


# These need the GPU to themselves.

PROBE = """
import json, os, time
from muster.agent.health.process import ProbeProcess
from muster.agent.health.readings import Reading
from muster.rank import ipc
began, probe = time.monotonic(), ProbeProcess(os.environ)
reading = probe.wait_for_listing()
listed = time.monotonic()
probe.socket.sendall(ipc.pack({"watch": list(range(len(reading.gpus))), "check": 1}))
while not reading.check:
    data = probe.socket.recv(1 << 16)
    assert data, "the probe exited"
    probe.unread += data
    for reading in map(Reading.from_plain, ipc.unpack(probe.unread)):
        pass
threads = len(os.listdir(f"/proc/{probe.pid}/task"))
probe.close()
times = {"listing_seconds": listed - began, "check_seconds": time.monotonic() - listed, "threads": threads}
print(json.dumps(reading._asdict() | times | {"gpus": [gpu._asdict() for gpu in reading.gpus]}))
"""
SMI_FIELDS = [
    "uuid",
    "name",
    "serial",
    "pci.bus_id",
    "driver_version",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "clocks.sm",
    "ecc.errors.uncorrected.volatile.total",
]


def compare_with_smi(trial, reading, line):
    """nvidia-smi puts brackets around what it cannot read, and the probe then keeps a default."""
    smi = dict(zip(SMI_FIELDS, (value.strip() for value in line.split(",")), strict=True))
    gpu = next((gpu for gpu in reading["gpus"] if gpu["uuid"] == smi["uuid"]), None)
    if gpu is None:
        trial.expect(False, f"the probe to list {smi['uuid']}")
        return
    agrees = {
        "name": lambda value: value == gpu["name"],
        "serial": lambda value: value == gpu["serial"],
        "pci.bus_id": lambda value: gpu["pci"] and gpu["pci"] in value.lower(),
        "driver_version": lambda value: value == reading["driver_version"],
        "memory.total": lambda value: abs(int(value) - gpu["memory_total"] / 2**20) <= 1,
        # The probe's figure includes what the driver reserves.
        "memory.used": lambda value: -64 <= gpu["memory_used"] / 2**20 - int(value) <= 1024,
        "utilization.gpu": lambda value: gpu["utilization"] is not None and abs(int(value) - gpu["utilization"]) <= 30,
        "clocks.sm": lambda value: abs(int(value) - gpu["clock"]) <= 0.3 * int(value),
        "ecc.errors.uncorrected.volatile.total": lambda value: int(value) == gpu["uncorrected_ecc"],
    }
    for field, agree in agrees.items():
        trial.expect(smi[field].startswith(("[", "N/A")) or agree(smi[field]), f"{field} to be {smi[field]}")


@case("alone")
def health_probe_and_top(trial):
    process = trial.start_scenario("busy", ranks=1)
    trial.wait_until(lambda: trial.has_record("busy") or process.poll() is not None)
    time.sleep(3)  # NVML averages the load over a second, and `top` shows the sample before.
    trial.notes["top"] = top = json.loads(trial.muster("top", "--json").stdout)["ranks"][0]
    trial.notes["probe"] = reading = python(trial, PROBE)
    if has_smi := shutil.which("nvidia-smi"):
        listed = trial.run("nvidia-smi", f"--query-gpu={','.join(SMI_FIELDS)}", "--format=csv,noheader,nounits")
        trial.run("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv")
        trial.run("nvidia-smi", "-q")
    (trial.folder / "measured").touch()
    expect_success(trial, trial.finish_job(process))
    if not has_smi:
        raise Skip("needs nvidia-smi, to compare the probe's readings with")
    lines = listed.stdout.strip().splitlines()
    trial.expect(len(lines) == len(reading["gpus"]), f"the probe to list {len(lines)} GPUs")
    for line in lines:
        compare_with_smi(trial, reading, line)
    if trial.on_gpu:
        trial.expect((top["gpu"] or 0) > 50, f"`muster top` to show a busy GPU, not {top['gpu']}")
        trial.expect(top["gpu_memory"] >= trial.record("busy")["bytes"], "`muster top` to show the rank's GPU memory")


@case("alone")
def restart_waits_for_memory(trial):
    job = trial.scenario("killed_while_holding_memory", "--max-restarts=2", ranks=1)
    expect_success(trial, job)
    trial.expect(job.verdict["attempts"] == 2, f"two attempts, not {job.verdict['attempts']}")
    first, second = trial.record("start-0"), trial.record("start-1")
    trial.notes["seconds_from_kill_to_restart"] = second["at"] - trial.record("killed")["at"]
    trial.expect(second["free"] > 0.95 * first["free"], "the memory to be free at the restart")


@case("alone")
def resume_from_a_snapshot(trial):
    for kill in ("never", "once"):
        expect_success(trial, trial.scenario("snapshots", "--max-restarts=1", ranks=1, env={"SCENARIO_KILL": kill}))
    whole, resumed = trial.record("never"), trial.record("once")
    trial.notes["seconds_of_each_snapshot"] = whole["seconds"]
    trial.expect(resumed["first"] == 6, f"a resume from step 6, not {resumed['first']}")
    trial.expect(resumed["loss"] == whole["loss"], f"the same last loss: {whole['loss']}, {resumed['loss']}")


@case("alone")
def hardware_check(trial):
    job = trial.run(*MUSTER, "check", "--hardware", "--json")
    trial.notes["report"] = report = json.loads(job.stdout)
    trial.expect(job.code == 0 and report["passed"], f"the hardware to pass: {report['problems']}")
    trial.expect({each["model"] == "CPU" for each in report["devices"]} == {not trial.on_gpu}, "the right devices")
