"""Health checks on one host, whose GPUs are those of the stand-in driver."""

import os
import re

import pytest
from inline_snapshot import snapshot

from tests.support import gpus
from tests.support.harness import Live
from tests.support.steps import script

pytestmark = pytest.mark.integration

SHOW = "import os\nprint(os.environ['RANK'], os.environ.get('CUDA_VISIBLE_DEVICES'))\n"
CUDA_ERROR = "raise RuntimeError('CUDA error: unspecified launch failure')"


@pytest.fixture
def run(ws, gpu_driver):
    ws.write("train.py", SHOW)
    return lambda *flags, code=0, **env: ws.muster("run", *flags, "train.py", env=gpu_driver.env | env, code=code)


def strikes(ws, *statements, rank=1):
    """Writes a script in which one rank runs the statements in the first attempt, while the others wait."""
    body = "".join(f"    {line}\n" for line in statements)
    text = f"if muster.attempt() > 1:\n    sys.exit()\nif RANK == {rank}:\n{body}idle()\n"
    script(ws, text, imports="import muster")


def verdict_of(stderr):
    text = stderr[stderr.index("muster: job failed") :]
    return re.sub(r"\d{4}-\d{4}-train\S*", "RUN", re.sub(r"after \S+:", "after 1s:", text))


def test_healthy_gpus_raise_no_warning_though_they_have_a_past(run, gpu_driver):
    gpu_driver.set(xid=79, gpu=0)  # This was logged before the job, and the GPU has been reset since.
    gpu_driver.set(ecc=2, clock_reasons=gpus.POWER_CAP, used=500)
    result = run()
    assert len(result.stdout.splitlines()) == 4
    assert "warning" not in result.stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"error": gpus.GPU_IS_LOST}, "is lost"),
        ({"error": gpus.UNKNOWN}, "is lost"),
        ({"error": gpus.RESET_REQUIRED}, "needs a reset"),
        ({"ecc": 1, "remap_pending": 1}, "has had an uncorrected ECC error, and still awaits a reset"),
        ({"recovery_action": 2}, "has had a fault, and still awaits a reboot"),
    ],
)
def test_a_faulty_gpu_stops_the_start_only_if_the_job_uses_it(ws, run, gpu_driver, fault, words):
    gpu_driver.set(gpu=2, **fault)
    assert not run(code=1).stdout
    cause = ws.why()["cause"]
    assert (cause["kind"], len(cause["hosts"])) == ("hardware", 1)
    assert cause["summary"].startswith(f"GPU 2 on {cause['hosts'][0]} {words}")
    assert "GPU 2" not in run("-n", "2").stderr
    assert sorted(run(CUDA_VISIBLE_DEVICES="1,3").stdout.splitlines()) == ["0 1,3", "1 1,3"]


def test_no_check_starts_on_a_faulty_gpu_with_a_warning(run, gpu_driver):
    gpu_driver.set(gpu=2, error=gpus.GPU_IS_LOST)
    result = run("--no-check")
    assert len(result.stdout.splitlines()) == 4
    assert re.search("warning: GPU 2 on .* is lost", result.stderr)


def test_a_gpu_that_a_cgroup_hides_is_no_fault(run, gpu_driver):
    gpu_driver.set(gpu=2, error=gpus.NO_PERMISSION)
    assert len(run().stdout.splitlines()) == 3


@pytest.mark.parametrize("command", ["run", "torchrun --nproc-per-node=auto", "torchrun --nproc-per-node=gpu"])
def test_a_broken_driver_does_not_turn_into_training_on_the_cpu(ws, gpu_driver, command):
    gpu_driver.set(init=gpus.VERSION_MISMATCH, cuda_init=803)
    ws.write("train.py", SHOW)
    result = ws.muster(*command.split(), "train.py", env=gpu_driver.env, code=1)
    assert not result.stdout
    assert "nvmlInit failed with NVML_ERROR_LIB_RM_VERSION_MISMATCH" in result.stderr
    assert ws.why()["cause"]["kind"] == "hardware"


def test_a_command_that_launches_nothing_is_warned_of_a_broken_driver(ws, gpu_driver):
    gpu_driver.set(init=gpus.VERSION_MISMATCH, cuda_init=803)
    script(ws, "wait('go')")
    job = Live(ws, "muster", "exec", "--", "python", "train.py", env=gpu_driver.env | {"RANK": "0"})
    job.says(r"warning: the NVIDIA driver on \S+ is broken")
    job.release("go")
    job.finish()


def test_a_job_that_asks_for_no_gpu_runs_beside_a_broken_driver(run, gpu_driver):
    gpu_driver.set(init=gpus.VERSION_MISMATCH, cuda_init=803)
    assert "driver" not in run(CUDA_VISIBLE_DEVICES="").stderr


def test_nvml_alone_being_broken_is_only_a_warning(run, gpu_driver):
    gpu_driver.set(init=gpus.VERSION_MISMATCH)
    result = run()
    assert len(result.stdout.splitlines()) == 4
    assert "though CUDA works" in result.stderr


def test_a_cpu_host_that_has_the_library_is_no_fault(run, gpu_driver):
    gpu_driver.set(init=gpus.DRIVER_NOT_LOADED)
    assert "warning" not in run().stderr
    gpu_driver.write("sys/bus/pci/devices/0000:18:00.0/vendor", "0x10de\n")
    gpu_driver.write("sys/bus/pci/devices/0000:18:00.0/class", "0x030200\n")
    assert "the PCI bus has 1 NVIDIA GPU" in run().stderr


def test_the_verdict_of_a_gpu_that_falls_off_the_bus_is_fit_to_send_to_a_provider(ws, run, gpu_driver):
    log = gpu_driver.write("dev/kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:19:00): 48, from before the job\n")
    line = "4,2,2,-;NVRM: Xid (PCI:0000:19:00): 79, pid=0, name=, GPU has fallen off the bus."
    logs = f"print({line!r}, file=open({str(log)!r}, 'a'), flush=True)"
    strikes(ws, "time.sleep(0.3)", logs, gpu_driver.statement(gpu=1, error=gpus.GPU_IS_LOST), CUDA_ERROR)
    stderr = run("--max-restarts", "3", code=1).stderr
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"], ws.why()["attempts"]) == ("hardware", [1], 1)
    assert verdict_of(stderr).replace(cause["hosts"][0], "HOST") == snapshot("""\
muster: job failed after 1s: GPU 1 on HOST fell off the bus (Xid 79), and rank 1 with it

  GPU 1: Stand-in GPU, UUID GPU-bbbb-1, serial 1650000001, PCI 0000:19:00, driver 580.65.06
  NVRM: Xid (PCI:0000:19:00): 79, pid=0, name=, GPU has fallen off the bus.
  NVML answers NVML_ERROR_GPU_IS_LOST

  What the job saw: rank 1 on HOST raised RuntimeError.
  Not restarted: the fault stays until HOST is repaired, and no spare can replace that host.
  hint: take the host out of service, and send the lines above to its provider
  Logs: muster logs RUN --rank 1
""")


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"xid": 119}, "stopped answering the driver (Xid 119)"), ({"ecc": 1}, "had an uncorrected ECC error")],
)
def test_a_new_fault_is_the_cause_of_a_failure_on_another_rank(ws, run, gpu_driver, fault, words):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=3, **fault), "raise RuntimeError('NCCL error')")
    run(code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"]) == ("hardware", [3])
    assert words in cause["summary"]
    assert "UUID GPU-dddd-3, serial 1650000003" in cause["summary"]


def test_an_ecc_error_that_needs_no_reset_is_restarted_on_the_same_host(ws, run, gpu_driver):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=1, ecc=1), CUDA_ERROR)
    run("--max-restarts", "1")
    assert [each["cause"]["kind"] for each in ws.why()["earlier_attempts"]] == ["hardware"]


def test_an_xid_that_a_program_can_cause_is_only_evidence(ws, run, gpu_driver):
    error = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=1, xid=31), gpu_driver.statement(gpu=0, xid=43), error)
    stderr = run(code=1).stderr
    assert ws.why()["cause"]["kind"] == "exception"
    assert "logged Xid 31, a memory page fault, which a bug in a kernel can cause" in stderr
    assert "Xid 43" not in stderr


def test_a_fault_on_a_gpu_that_the_job_does_not_use_is_not_the_cause(ws, run, gpu_driver):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=3, xid=79), "raise ValueError('bad batch')")
    assert "Xid" not in run("-n", "2", code=1).stderr
    assert ws.why()["cause"]["kind"] == "exception"


def test_a_gpu_counts_as_used_once_a_rank_is_seen_on_it(ws, run, gpu_driver):
    takes_gpu_3 = f"print('* 3 pid', os.getpid(), file=open('{gpu_driver.folder}/script', 'a'), flush=True)"
    strikes(ws, takes_gpu_3, "time.sleep(1.5)", gpu_driver.statement(gpu=3, xid=79), CUDA_ERROR, rank=0)
    run("-n", "1", code=1)
    assert ws.why()["cause"]["summary"].startswith("GPU 3 on ")


def test_a_stall_is_checked_and_ends_on_a_fatal_fault(ws, run, gpu_driver):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=1, xid=79))
    run("--hang-warn", "1", code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"]) == ("hardware", [1])


def test_a_stall_shows_the_faults_that_are_not_fatal_and_goes_on(ws, gpu_driver):
    port = "sys/class/infiniband/mlx5_0/ports/1"
    state = gpu_driver.write(f"{port}/state", "4: ACTIVE\n")
    gpu_driver.write(f"{port}/rate", "400 Gb/sec (4X NDR)\n")
    faults = gpu_driver.statement(gpu=1, nvlinks=12), f"open({str(state)!r}, 'w').write('1: DOWN')"
    script(ws, "time.sleep(0.3)\n{}\n{}\nwait('go')".format(*faults))
    job = Live(ws, "muster", "run", "-n", "2", "--hang-warn", "1", "train.py", env=gpu_driver.env)
    job.says(r"warning: GPU 1 on \S+ has 12 of 18 NVLinks up \(rank 1\)")
    job.says(r"warning: InfiniBand port mlx5_0:1 on \S+ is DOWN, not ACTIVE")
    job.release("go")
    job.finish()


def test_check_shows_what_a_launch_keeps_quiet_about(ws, run, gpu_driver):
    gpu_driver.set(gpu=0, remap_pending=1)
    gpu_driver.set(gpu=1, fabric_state=2)
    gpu_driver.set(gpu=2, clock_reasons=gpus.HARDWARE_THERMAL_SLOWDOWN, clock=345)
    checked = ws.muster("check", "train.py", env=gpu_driver.env).stderr
    assert "will be remapped only at its next reset" in checked
    assert "check nvidia-fabricmanager" in checked
    assert "throttled to 345 MHz by hardware thermal slowdown" in checked
    assert "throttled" not in run().stderr


def test_a_blocked_call_holds_back_neither_output_nor_the_end(ws, gpu_driver):
    """The stand-in blocks for an hour, so the test would time out if anything waited for it."""
    blocks = gpu_driver.statement(gpu=0, delay=3_600_000)
    script(ws, f"{blocks}\ntime.sleep(1.5)\nprint('still training', file=sys.stderr)\nwait('go')")
    job = Live(ws, "muster", "run", "-n", "1", "train.py", env=gpu_driver.env)
    job.says("still training")
    job.release("go")
    job.finish()


def test_a_healthy_start_does_not_wait_for_a_slow_check(ws, gpu_driver):
    """Reading a FIFO blocks until the rank opens it, so the check can end only after the rank has started."""
    state = gpu_driver.write("sys/class/infiniband/mlx5_0/ports/1/state")
    state.unlink()
    os.mkfifo(state)
    faults = gpu_driver.statement(gpu=0, error=gpus.GPU_IS_LOST)
    script(ws, f"{faults}\nwith open({str(state)!r}, 'w') as fifo:\n    os.unlink(fifo.name)\nidle()")
    stderr = ws.muster("run", "-n", "1", "train.py", env=gpu_driver.env, code=1).stderr
    assert "does not answer" not in stderr
    assert ws.why()["cause"]["summary"].startswith("GPU 0 on ")


def test_a_restart_waits_for_gpu_memory(ws, gpu_driver):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=1, used=70_000), "raise ValueError")
    job = Live(ws, "muster", "run", "--max-restarts", "1", "train.py", env=gpu_driver.env)
    job.says(r"GPU 1 still holds .* of the last attempt's memory; waiting up to 2m")
    assert ws.why()["attempts"] == 1
    gpu_driver.set(gpu=1, used=100)
    job.finish()


def test_memory_that_another_user_has_taken_is_not_waited_for(ws, run, gpu_driver):
    strikes(ws, "time.sleep(0.3)", gpu_driver.statement(gpu=1, pid=1, used=70_000), "raise ValueError")
    assert "still holds" not in run("--max-restarts", "1").stderr


def test_with_mig_and_no_mask_one_rank_starts(run, gpu_driver):
    gpu_driver.set(count=1, mig=3)
    result = run()
    assert result.stdout == "0 None\n"
    assert "MIG is on, and CUDA shows a process only the first of the 3 instances" in result.stderr


def test_each_rank_can_have_a_mig_instance_and_a_fault_of_their_gpu_is_theirs(ws, gpu_driver):
    gpu_driver.set(count=2, mig=2)
    ws.write("train.py", SHOW)
    command = "torchrun", "--nproc-per-node=2", "--virtual-local-rank", "train.py"
    env = gpu_driver.env | {"CUDA_VISIBLE_DEVICES": "MIG-1-0,MIG-1-1"}
    assert sorted(ws.muster(*command, env=env).stdout.splitlines()) == ["0 MIG-1-0", "1 MIG-1-1"]
    gpu_driver.set(gpu=1, recovery_action=1)
    ws.muster(*command, env=env, code=1)
    assert ws.why()["cause"]["summary"].startswith("GPU 1 on ")


def test_on_amd_the_mask_that_is_in_force_is_narrowed(ws, gpu_driver):
    gpu_driver.write("dev/kfd")
    ws.write("lib/torch.py", "class cuda:\n    device_count = lambda: 8\n")
    ws.write("train.py", "import os\nprint(os.environ['HIP_VISIBLE_DEVICES'], os.environ.get('CUDA_VISIBLE_DEVICES'))")
    env = {"_MUSTER_DEVICE_ROOT": str(gpu_driver.folder), "HIP_VISIBLE_DEVICES": "4,5,6", "PYTHONPATH": "lib"}
    result = ws.muster("run", "--include", "localhost:5,6", "train.py", env=env)
    assert result.stdout.splitlines() == ["5,6 None"] * 2


@pytest.mark.slow
def test_a_call_that_stays_blocked_is_reported(ws, gpu_driver):
    script(ws, f"{gpu_driver.statement(gpu=0, delay=3_600_000)}\nwait('go')")
    job = Live(ws, "muster", "run", "-n", "1", "train.py", env=gpu_driver.env)
    job.says(r"warning: the NVIDIA driver on \S+ does not answer: nvmlDevice\w+ has not returned for GPU 0")
    job.release("go")
    job.finish()


@pytest.mark.slow
def test_a_driver_that_never_lists_its_gpus_is_broken(run, gpu_driver):
    gpu_driver.set(init_delay=3_600_000)
    assert "nvmlInit_v2 gave no answer in 1m" in run(code=1).stderr


@pytest.mark.slow
def test_a_gpu_that_stays_throttled_is_named(ws, gpu_driver):
    gpu_driver.set(load=100, clock_reasons=gpus.POWER_CAP)
    gpu_driver.set(gpu=2, clock_reasons=gpus.HARDWARE_THERMAL_SLOWDOWN, clock=345)
    script(ws, "wait('go')")
    job = Live(ws, "muster", "run", "train.py", env=gpu_driver.env)
    job.says(r"GPU 2 on \S+ is slow: hardware thermal slowdown holds it at 345 MHz, where another runs at 1980 MHz")
    job.release("go")
    job.finish()
    assert job.said.count("is slow") == 1
