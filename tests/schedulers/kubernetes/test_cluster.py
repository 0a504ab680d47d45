"""Jobs on a real Kubernetes of three nodes. The tests that take a minute are slow ones."""

import json
import os
import shutil

import pytest
import yaml

from tests.support.harness import wait_until
from tests.support.kubernetes import User, kubernetes_rig
from tests.support.steps import script

ALL_REDUCE = """
    import os, sys, torch, torch.distributed as dist, helper
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    given = helper.WORD, os.environ["PRICE"], os.environ["KEY"], *sys.argv[1:]
    print("rank", dist.get_rank(), "total", int(total), *given)
    assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize > 1 << 30
    dist.destroy_process_group()
"""
# The first attempt trains until it is asked to stop. A later one says where it ran, and with which code.
RESUMES = """
    print("attempt", muster.attempt(), "rank", RANK, "in pod", socket.gethostname()[-1], os.path.exists("steps.py"))
    os.chdir("/shared")
    if muster.attempt() == 1:
        muster.progress(7, loss=0.5)
        muster.should_stop()
        ready()
        while not muster.should_stop():
            time.sleep(0.05)
        mark(f"saved{RANK}")
"""
TWO = ("--nnodes", "2")
QUICK = ("--host-timeout", "4", "--shutdown-timeout", "2")


@pytest.fixture(scope="module")
def cluster(needs_kubernetes):
    with kubernetes_rig(3) as rig:
        yield rig


@pytest.fixture
def user(ws, cluster):
    script(ws, RESUMES, imports="import muster, socket")
    user = User(ws, cluster)
    yield user
    user.leave()


def make_too_large_for_a_secret(ws):
    ws.write("weights.bin", os.urandom(2 << 20))


def test_a_job_trains_on_its_shipped_files_with_a_secret_and_leaves_nothing(ws, user):
    ws.write("train.py", ALL_REDUCE)
    ws.write("helper.py", "WORD = 'shipped'")
    flags = *user.flags(container={"workingDir": "/"}), *TWO, "--sync", "--env", "KEY", "--env", "PRICE=$(HOME)$$"
    job = user.submit(*flags, "train.py", "$(HOME)", env={"KEY": "hunter2-hunter2"})
    assert sorted(job.finish().splitlines()) == [f"rank {n} total 2 shipped $(HOME)$$ *** $(HOME)" for n in (0, 1)]
    assert job.said.count("job succeeded") == 1
    assert "FailedMount" not in job.said
    assert user.await_end(job.name) == "Complete"
    assert "hunter2" not in json.dumps(user.get("jobs,pods,configmaps,services", job.name))
    assert not any(b"hunter2" in path.read_bytes() for path in ws.home.rglob("*") if path.is_file())
    record = json.loads(user.muster("show", "--json").stdout)
    assert "helper.py" in record["code"]["changed"] and record["environment"]["KEY"] == "***"
    assert ["torch" in host["packages"] for host in record["hosts"]] == [True, True]

    bystander = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": job.name}}
    user.create(bystander)
    user.muster("clean", "--all")
    wait_until(lambda: not user.get("jobs,pods,configmaps,services,secrets", job.name), interval=0.3)
    assert user.kubectl("get", "configmap", job.name)


def test_a_failure_can_be_read_after_the_pods_have_ended_with_nobody_following(ws, user):
    script(ws, "print('hello from', RANK)\nif RANK == 1:\n    raise ValueError('bad batch')\nidle()")
    name = user.detach(*user.flags(), *TWO, "train.py")
    assert user.await_end(name) == "Failed"
    assert "hello from 1" in user.muster("logs", "--rank", "1").stdout
    cause = user.why()["cause"]
    assert (cause["kind"], cause["ranks"], cause["hosts"]) == ("exception", [1], [f"{name}-1"])
    assert "ValueError: bad batch" in user.muster("report", "--output", "-").stdout
    assert len(user.get("pods", name)) == 2


def test_ctrl_c_only_stops_following_and_every_command_reaches_the_job(ws, user):
    job = user.submit(*user.flags(), *TWO, "train.py")
    ws.wait_for("ready0", "ready1")
    job.press_ctrl_c()
    job.says("The job goes on")
    job.finish(130)
    wait_until(lambda: [row["step"] for row in json.loads(user.muster("top", "--json").stdout)["ranks"]] == [7, 7])
    (row,) = json.loads(user.muster("ps", "--json").stdout)
    assert (row["state"], row["ranks"], row["hosts"]) == ("running", 2, 2)
    assert [bool(each["frames"]) for each in json.loads(user.muster("stacks", "--json").stdout)] == [True, True]
    profiled = json.loads(user.muster("profile", "--seconds=0.3", "--json", "--output=flame.txt").stdout)
    assert sorted(rank for group in profiled["groups"] for rank in group["ranks"]) == [0, 1]
    assert "rank 1;<module> (train.py:" in (ws.path / "flame.txt").read_text()
    assert json.loads(user.muster("stop", "--json").stdout)["cause"]["kind"] == "interrupted"
    ws.wait_for("saved0", "saved1")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpus", "3"), r"pending: Unschedulable: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu"),
        (("--image", "localhost/missing:1"), r"pending: (ErrImagePull|ImagePullBackOff): .*localhost/missing"),
    ],
)
def test_a_pending_job_says_why_and_can_be_stopped(user, flags, words):
    job = user.submit(*user.flags(), *flags, "train.py")
    job.says(words)
    assert json.loads(user.muster("ps", "--json").stdout)[0]["state"] == "queued"
    user.muster("stop")
    job.finish(143)
    wait_until(lambda: not user.get("jobs,pods", job.name), interval=0.3)


def test_the_first_pod_is_evicted_and_its_replacement_gets_the_files_and_the_history_from_the_other(ws, user):
    make_too_large_for_a_secret(ws)
    name = user.detach(*user.flags(), *TWO, "--sync", "--max-restarts", "1", "train.py")
    ws.wait_for("ready0", "ready1")
    user.evict(user.pod(name, 0))
    assert user.await_end(name) == "Complete"
    assert (ws.path / "saved1").exists()
    verdict = user.why()
    assert (verdict["status"], verdict["attempts"]) == ("succeeded", 2)
    assert [each["cause"]["kind"] for each in verdict["earlier_attempts"]] == ["preempted"]
    assert verdict["earlier_attempts"][0]["cost_seconds"] > 1  # The wait for the new pod counts.
    lines = sorted(user.muster("logs", "--attempt", "2").stdout.splitlines())
    assert lines == [f"[rank {n}] attempt 2 rank {n} in pod {n} True" for n in (0, 1)]


@pytest.mark.slow
def test_the_manifests_of_a_dry_run_work_by_themselves(ws, user):
    script(ws, "import muster\nmark(f'ran{RANK}', muster.__file__)")
    manifests = user.muster("run", *user.flags(), *TWO, "--gpus", "2", "--dry-run", "train.py").stdout
    name = next(yaml.safe_load_all(manifests))["metadata"]["name"]
    assert not user.get("jobs", name)
    user.kubectl("apply", "-f", "-", input=manifests)
    assert user.await_end(name) == "Complete"
    assert (ws.path / "ran3").read_text().startswith("/muster/package/")


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [("torchrun", "--nproc-per-node=2", *TWO), ("deepspeed", "--num_gpus=2", "--num_nodes=2")]
)
def test_the_flags_of_torchrun_and_deepspeed_keep_their_meaning(ws, user, launcher):
    script(ws, "print(RANK, os.environ['WORLD_SIZE'])")
    job = user.submit(*user.flags(), *launcher[1:], "train.py", command=launcher[0])
    assert sorted(job.finish().splitlines()) == [f"{rank} 4" for rank in range(4)]


@pytest.mark.slow
def test_a_job_over_quota_says_so_in_another_namespace(user):
    user.kubectl("create", "namespace", "team", admin=True)
    user.kubectl("create", "rolebinding", "user", "--clusterrole=edit", "--user=user", "-n", "team", admin=True)
    user.kubectl("create", "quota", "few", "--hard=pods=1", "-n", "team", admin=True)
    job = user.submit(*user.flags(), *TWO, "--namespace", "team", "train.py")
    job.says(r"has 1 of its 2 pods: FailedCreate: .*exceeded quota: few")
    user.muster("stop")
    job.finish(143)


@pytest.mark.slow
def test_what_the_cluster_refuses_leaves_nothing_behind(ws, user):
    stderr = user.muster("run", *user.flags(), "--namespace", "kube-system", "train.py", code=1).stderr
    assert "forbidden" in stderr
    stderr = user.muster("run", *user.flags(tolerations="all"), "train.py", code=1).stderr
    assert "tolerations" in stderr
    assert not list((ws.home / "runs").iterdir())


@pytest.mark.slow
def test_an_image_without_python_is_named_as_the_cause(user):
    job = user.submit("--on", "kubernetes", "--image", "localhost/rig:1", "train.py")
    job.finish(1)
    assert "could not start its container" in job.said
    assert "check that the image has `python3`" in job.said


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["a rank", "the whole container"])
def test_a_pod_that_runs_out_of_memory_gets_that_verdict(ws, user, victim):
    # With cgroup v2 the kernel kills every process of the container. Here only the first process can stand for that.
    prefer_the_first = (
        "open('/proc/1/oom_score_adj', 'w').write('1000'); open('/dev/shm/a', 'wb').write(bytes(150 << 20))"
    )
    grows = (
        "[bytearray(b'x') * (1 << 20) for _ in range(1000)]"
        if victim == "a rank"
        else "os.system('cat /dev/zero >/dev/shm/b')"
    )
    script(ws, f"if RANK == 1:\n    {prefer_the_first if victim != 'a rank' else 'pass'}\n    {grows}\nidle()")
    job = user.submit(*user.flags(container={"resources": {"limits": {"memory": "500Mi"}}}), *TWO, "train.py")
    job.finish(137)
    cause = user.why()["cause"]
    assert (cause["kind"], cause["hosts"]) == ("out-of-memory", [f"{job.name}-1"])


@pytest.mark.slow
@pytest.mark.parametrize("host_network", [False, True])
def test_an_eviction_is_the_verdict_of_a_job_without_restarts(ws, user, host_network):
    job = user.submit(*user.flags(hostNetwork=host_network), *TWO, "--gpus=2", "-n", "1", "train.py")
    ws.wait_for("ready0", "ready1")
    user.evict(user.pod(job.name, 1))
    job.finish(143)
    cause = user.why()["cause"]
    assert (cause["kind"], cause["hosts"]) == ("preempted", [f"{job.name}-1"])
    assert cause["summary"].endswith("was evicted")
    assert user.await_end(job.name) == "Failed"


@pytest.mark.slow
def test_a_script_that_the_image_lacks_is_refused_in_the_name_of_each_pod(user):
    job = user.submit(*user.flags(), *TWO, "missing.py")
    job.finish(2)
    assert f"{job.name}-0, {job.name}-1: cannot read the script missing.py" in job.said


@pytest.mark.slow
@pytest.mark.parametrize("pods", [1, 2])
def test_a_pod_with_a_fatal_gpu_fault_is_replaced(ws, user, gpu_driver, pods):
    shutil.copytree(gpu_driver.folder, ws.path / "driver")
    body = """
        if muster.attempt() == 1:
            time.sleep(0.5)
            if RANK == 0:
                print(socket.gethostname(), "0 xid 79", file=open("driver/script", "a"), flush=True)
                raise RuntimeError("CUDA error")
            idle()
    """
    script(ws, body, imports="import muster, socket")
    env = [f"--env={name}=/shared/driver" for name in gpu_driver.env]
    user.submit(*user.flags(), *env, f"--nnodes={pods}", "-n", "1", "--max-restarts=1", "train.py").finish()
    assert user.why()["attempts"] == 2


@pytest.mark.slow
def test_a_job_that_is_deleted_while_it_runs_has_been_stopped(ws, user):
    script(ws, "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), sys.exit()))\nready()\nidle()")
    job = user.submit(*user.flags(), *TWO, "train.py")
    ws.wait_for("ready0", "ready1")
    user.kubectl("delete", "job", job.name)
    job.finish(143)
    assert user.why()["cause"]["summary"].endswith("was deleted")


@pytest.mark.slow
def test_check_runs_preflight_in_the_pods(ws, user):
    job = user.submit(*user.flags(), *TWO, "train.py", command="check")
    assert f"{job.name}-1" in job.finish() + job.said
    assert not (ws.path / "ready0").exists()


@pytest.mark.slow
def test_a_job_is_not_called_queued_while_the_cluster_is_away_and_is_stopped_once_it_is_back(ws, user):
    user.detach(*user.flags(), *TWO, "train.py")
    ws.wait_for("ready0", "ready1")
    user.muster("ps")
    ws.write("bin/kubectl", "#!/bin/sh\nexit 1\n").chmod(0o755)
    away = {"PATH": f"{ws.path}/bin:{ws.env['PATH']}"}
    assert "has not been stopped" in user.muster("stop", env=away, code=1).stderr
    listed = user.muster("ps", "--json", env=away)
    assert json.loads(listed.stdout)[0]["state"] in ("running", "silent")
    assert listed.stderr.count("the cluster cannot be asked") == 1
    wait_until(lambda: user.why()["status"] == "stopped", interval=0.5)
    ws.wait_for("saved0", "saved1")


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_pod_that_is_deleted_before_the_start_does_not_leave_the_others_waiting(ws, user, index):
    hold = f"while [ $JOB_COMPLETION_INDEX = {index} ]; do sleep 1; done"
    slow = {"name": "slow", "image": "localhost/rig:1", "command": ["sh", "-c", hold]}
    job = user.submit(*user.flags(initContainers=[slow], terminationGracePeriodSeconds=2), *TWO, "train.py")
    job.says(f"the pod {job.name}-{index} is pending")
    user.kubectl("delete", "pod", user.pod(job.name, index)["metadata"]["name"])
    job.finish(143)
    assert user.why()["cause"]["hosts"] == [f"{job.name}-{index}"]
    wait_until(lambda: not user.get("jobs,pods", job.name), interval=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("pods", "index"), [(1, 0), (2, 0), (2, 1)])
def test_a_failed_init_container_ends_the_job_and_its_log_is_kept(user, pods, index):
    fails = f"[ $JOB_COMPLETION_INDEX != {index} ] || {{ echo no such bucket; exit 3; }}"
    fetch = {"name": "fetch", "image": "localhost/rig:1", "command": ["sh", "-c", fails]}
    job = user.submit(*user.flags(initContainers=[fetch]), f"--nnodes={pods}", "train.py")
    job.finish(1)
    assert "its init container fetch, which exited with code 3" in job.said
    assert user.await_end(job.name) == "Failed"
    assert user.kubectl(*user.why()["cause"]["hint"].split("`")[1].split()[1:]) == "no such bucket\n"


@pytest.mark.slow
def test_a_job_that_a_queue_suspends_has_not_ended(ws, user):
    name = user.detach(*user.flags(), *TWO, "train.py")
    ws.wait_for("ready0", "ready1")
    first = user.pod(name, 0)["metadata"]["name"]
    # A finalizer keeps the pod and its verdict in sight, which otherwise they are only for a moment.
    user.kubectl("patch", "pod", first, "-p", json.dumps({"metadata": {"finalizers": ["example.com/keep"]}}))
    user.muster("ps")
    user.kubectl("patch", "job", name, "-p", json.dumps({"spec": {"suspend": True}}))
    try:
        while user.pod(name, 0)["status"]["phase"] == "Running":
            user.muster("ps")
        # A command reuses what another learnt from the cluster in the last half second.
        wait_until(lambda: json.loads(user.muster("ps", "--json").stdout)[0]["state"] == "queued", 5)
    finally:
        user.kubectl("patch", "pod", first, "--type=merge", "-p", json.dumps({"metadata": {"finalizers": None}}))
    for rank in (0, 1):
        (ws.path / f"ready{rank}").unlink()
    user.kubectl("patch", "job", name, "-p", json.dumps({"spec": {"suspend": False}}))
    ws.wait_for("ready0", "ready1")
    assert json.loads(user.muster("stop", "--json").stdout)["cause"]["kind"] == "interrupted"


@pytest.mark.slow
def test_a_job_of_one_pod_is_preempted_saves_and_comes_back(ws, user):
    node = {"nodeSelector": {"kubernetes.io/hostname": "n2"}}
    name = user.detach(*user.flags(**node), "--gpus", "2", "--max-restarts", "1", "train.py")
    ws.wait_for("ready0", "ready1")
    user.muster("ps")
    user.kubectl("create", "priorityclass", "urgent", "--value=1000", admin=True)
    container = {
        "name": "a",
        "image": "localhost/rig:1",
        "command": ["true"],
        "resources": {"limits": {"nvidia.com/gpu": 2}},
    }
    spec = {"containers": [container], "restartPolicy": "Never", "priorityClassName": "urgent", **node}
    user.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent"}, "spec": spec})
    assert user.await_end(name) == "Complete"
    assert (ws.path / "saved1").exists()
    (earlier,) = user.why()["earlier_attempts"]
    assert earlier["cause"]["summary"].endswith("was preempted")


@pytest.mark.slow
@pytest.mark.parametrize("pods", [1, 2])
def test_a_job_that_has_failed_for_good_is_not_started_again(ws, user, pods):
    script(ws, "print('started', file=open(f'starts{RANK}', 'a'))\nimport a_module_that_is_missing")
    name = user.detach(*user.flags(), f"--nnodes={pods}", "--max-restarts=2", "--no-check", "train.py")
    assert user.await_end(name) == "Failed"
    assert (ws.path / "starts0").read_text() == "started\n"
    assert user.why()["cause"]["kind"] == "exception"


@pytest.mark.slow
def test_only_the_end_of_a_long_log_outlives_the_pods_unless_it_is_followed(ws, user):
    script(ws, "for line in range(200_000):\n    print(RANK, line, 'x' * 40)")
    name = user.detach(*user.flags(), *TWO, "train.py")
    user.await_end(name)
    kept = user.muster("logs", "--rank", "1").stdout
    assert "ended with the pod" in kept
    assert kept.endswith(f"1 199999 {'x' * 40}\n")
    assert len(user.submit(*user.flags(), *TWO, "train.py").finish().splitlines()) == 400_000


@pytest.mark.slow
def test_the_cluster_forgets_the_job_after_its_time_to_live(ws, user):
    script(ws, "pass")
    name = user.detach(*user.flags(), "--ttl", "1", "--sync", "train.py")
    wait_until(lambda: not user.get("jobs,pods,configmaps,services,secrets", name), interval=0.5)
    assert "time to live" in user.why()["cause"]["summary"]


@pytest.mark.slow
@pytest.mark.kubernetes
@pytest.mark.root
@pytest.mark.parametrize(("index", "restarts"), [(0, 1), (1, 1), (0, 0)])
def test_any_pods_node_can_be_lost(ws, index, restarts):
    """The nodes of the two pods are n2 and n3, and then n4."""
    script(ws, RESUMES, imports="import muster, socket")
    make_too_large_for_a_secret(ws)
    with kubernetes_rig(4) as rig:
        user = User(ws, rig)
        user.kubectl("cordon", "n1", admin=True)
        flags = *user.flags(), *TWO, *QUICK, "--gpus=2", "-n", "1", "--sync", f"--max-restarts={restarts}"
        name = user.detach(*flags, "train.py")
        ws.wait_for("ready0", "ready1")
        rig.do("off", user.pod(name, index)["spec"]["nodeName"])
        finished = user.muster("logs", "--follow").stderr
        verdict = user.why()
        if restarts:
            assert (verdict["status"], verdict["attempts"]) == ("succeeded", 2), finished
            assert f"attempt 2 rank {index} in pod {index} True" in user.muster("logs").stdout
        cause = (verdict["earlier_attempts"][0] if restarts else verdict)["cause"]
        assert (cause["kind"], cause["hosts"]) == ("host-lost", [f"{name}-{index}"])


@pytest.mark.slow
@pytest.mark.kubernetes
@pytest.mark.root
def test_a_first_pod_that_is_cut_off_ends_its_ranks_before_the_next_attempt_starts(ws):
    body = """
        if muster.attempt() == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready()
            while True:
                mark(f"last{RANK}", time.time())
                time.sleep(0.05)
        mark(f"next{RANK}", time.time())
    """
    script(ws, body, imports="import muster")
    with kubernetes_rig(3) as rig:
        user = User(ws, rig)
        user.kubectl("cordon", "n1", admin=True)
        job = user.submit(*user.flags(), *TWO, *QUICK, "--gpus=2", "-n", "1", "--max-restarts=1", "train.py")
        ws.wait_for("ready0", "ready1")
        rig.do("cut", node := user.pod(job.name, 0)["spec"]["nodeName"])
        second = user.pod(job.name, 1)["metadata"]["name"]
        wait_until(lambda: "waiting for all pods" in user.kubectl("logs", second), interval=0.5)
        rig.do("mend", node)
        job.finish()
        last, following = (
            [float((ws.path / f"{name}{rank}").read_text()) for rank in (0, 1)] for name in ("last", "next")
        )
        assert max(last) < min(following)
