"""Real gloo jobs that stall, deadlock, or only look as if they did. Importing torch is dear, so jobs have stages."""

import os
import re
import signal
import socket
from types import SimpleNamespace

import pytest

from muster.agent.monitor.activity import RankActivity
from muster.system import procfs
from tests.support.gloo_scripts import HELD, HOLDS, JOINED, TORCH, write
from tests.support.harness import Live
from tests.support.steps import script

pytestmark = pytest.mark.integration


def resume(job, name):
    job.release(name)
    job.says("the job is moving again")


def run(ws, *flags, ranks=3, **options):
    return Live(ws, "muster", "run", "-n", str(ranks), *flags, "train.py", **options)


def test_each_kind_of_stall_is_explained_once_and_left_alone(ws):
    os.mkfifo(ws.path / "gil")
    os.mkfifo(ws.path / "native")
    at = write(
        ws,
        TORCH,
        """
        def chatter():
            while not os.path.exists("chatter"):
                print("still here"); time.sleep(0.02)
        def freeze():
            for step in range(50):
                muster.progress(step, loss=0.5); time.sleep(0.02)
            open("pid", "w").write(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank == 1:
            hold("init")
        dist.init_process_group("gloo")
        pair = dist.new_group([1, 2])
        stalls = [chatter, lambda: grip(ctypes.PyDLL(None), "gil"), lambda: grip(ctypes.CDLL(None), "native"), freeze]
        for stall in stalls:
            if rank == 1:
                stall()
            dist.all_reduce(x)
        while rank == 0 and not os.path.exists("pair"):
            muster.progress(0); time.sleep(0.02)
        if rank == 1:
            hold("pair")
        if rank:
            dist.all_reduce(x, group=pair)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    job = run(ws, "--hang-warn", "1")
    job.says(rf"1s: ranks 0, 2 wait in init_process_group .*\n  rank 1 on \S+ never entered it, and {HELD}")
    resume(job, "init")
    job.says(
        rf"ranks 0, 2 wait in all_reduce #1 \({at('dist.all_reduce(x)')}\)\n  rank 1 .* never entered it, .*chatter"
    )
    resume(job, "chatter")
    job.says(rf"all_reduce #2 .*\n  rank 1 .* holds the GIL \(state S\) and sleeps in {at('poll gave')} in grip")
    assert "holds the GIL" in ws.muster("stacks").stdout
    resume(job, "gil")
    job.says(rf"all_reduce #3 .*\n  rank 1 .* never entered it, and sleeps in {at('poll gave')} in grip")
    resume(job, "native")
    job.says(r"all_reduce #4 .*\n  rank 1 .* is stopped \(state T\); last known position, \S+ ago: .* in freeze")
    stopped, waiting = ws.muster("stacks").stdout.split("\n\n")
    assert re.match(r"rank 1 on \S+ is stopped .*\n  rank 1 last reported step 49, loss 0.5.*\n", stopped)
    assert re.match(r"ranks 0, 2 on \S+ wait in all_reduce #4", waiting)
    assert "    dist.all_reduce(x)" in waiting
    os.kill(int((ws.path / "pid").read_text()), signal.SIGCONT)
    job.says("moving again")
    job.says(r"rank 2 waits in all_reduce #1 in the group of ranks 1, 2 .*\n  rank 1 .* never entered it")
    job.release("pair")  # The job may end before its next heartbeat, and so never say that it moves again.
    assert re.findall("poll gave .*", job.finish()) == ["poll gave 1"] * 2
    assert job.said.count("in all_reduce #2") == 1
    assert "is not running" in ws.muster("stacks", code=1).stderr


def test_healthy_jobs_that_look_deadlocked_are_left_alone(ws):
    """Each stage is held until it has been reported, which is later than a deadlock would have been."""
    os.mkfifo(ws.path / "disk")
    write(
        ws,
        JOINED,
        """
        import multiprocessing
        other = dist.new_group()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=other, async_op=True)
            torch.save(x, "disk")
        dist.barrier()
        (work if rank == 0 else dist.all_reduce(torch.ones(1), group=other, async_op=True)).wait()

        if rank == 0:
            orders = multiprocessing.SimpleQueue()
            def serve():
                orders.get()
                dist.all_reduce(torch.ones(1), group=other)
            server = threading.Thread(target=serve)
            server.start()
            open("order", "w").write(f"/proc/{os.getpid()}/fd/{orders._writer.fileno()}")
        else:
            dist.all_reduce(torch.ones(1), group=other)
        dist.barrier()
        if rank == 0:
            server.join()
        dist.destroy_process_group()
        """,
    )
    job = run(ws, "--hang-warn", "5", ranks=2)
    job.says(r"rank 1 waits in barrier #1 .*\n  rank 0 ")
    (ws.path / "disk").read_bytes()
    job.says(r"no progress for 5s: .*\n.* waits in all_reduce #2|no progress for 5s: .* waits in all_reduce #2")
    with open((ws.path / "order").read_text(), "wb") as queue:
        queue.write(b"\0\0\0\2N.")  # a pickled None
    job.finish()
    assert "cannot match" not in job.said


def test_sends_and_an_earlier_group_do_not_confuse_the_count(ws):
    write(
        ws,
        JOINED,
        """
        for _ in range(3):
            if rank < 2:
                dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        if rank == 0:
            hold("pipeline")
        dist.all_reduce(x)
        dist.destroy_process_group()
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
        if rank == 2:
            hold("again")
        dist.barrier()
        dist.destroy_process_group()
        if rank == 2:
            hold("end")
        """,
    )
    job = run(ws, "--hang-warn", "1")
    job.says(r"ranks 1, 2 wait in all_reduce #1 .*\n  rank 0 .* never entered it")
    resume(job, "pipeline")
    job.says(r"ranks 0, 1 wait in barrier #1 .*\n  rank 2 .* never entered it")
    resume(job, "again")
    # On a busy machine the other ranks may still be exiting, and rank 2 then has a line of its own.
    job.says(rf"no progress for 1s: (no rank waits in a collective\n  )?rank 2 on \S+ {HELD}")
    job.release("end")
    job.finish()
    assert "cannot match" not in job.said


FAULTS = """
    fault = sys.argv[1]
    other = dist.new_group()
    if fault == "uneven":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        for _ in range(3 if rank == 2 else 4):
            model(x).backward()
        dist.barrier()
    if fault == "same-line":
        dist.all_reduce(torch.ones(400 if rank == 2 else 4))
    if rank == 2:
        if fault == "kind":
            dist.broadcast(x, 0)
        if fault == "size":
            dist.all_reduce(torch.ones(400))
        if fault == "type":
            dist.all_reduce(x.double())
        if fault == "order":
            dist.all_reduce(x, group=other)
        if fault == "exit":
            if not os.fork():
                hold("never")  # keeps the connections open, so that gloo sees nothing
            os._exit(0)
    dist.all_reduce(x)  # last
"""


@pytest.mark.parametrize(
    ("fault", "kind", "lines"),
    [
        ("kind", "mismatch", ["dist.broadcast", "# last"]),
        ("size", "mismatch", ["dist.all_reduce(torch.ones(400))", "# last"]),
        pytest.param("same-line", "mismatch", ["400 if rank"], marks=pytest.mark.slow),
        pytest.param("type", "mismatch", ["x.double()", "# last"], marks=pytest.mark.slow),
        ("order", "mismatch", ["group=other", "# last"]),
        ("uneven", "mismatch", ["dist.barrier", "backward()"]),
        ("exit", "early-exit", ["# last"]),
    ],
)
def test_a_job_that_cannot_go_on_is_ended(ws, fault, kind, lines):
    at = write(ws, JOINED, FAULTS)
    result = ws.muster("run", "-n", "3", "train.py", fault, code=None)
    cause, verdict = ws.why()["cause"], result.stderr.partition("muster: job failed")[2]
    assert result.returncode != 0
    assert (cause["kind"], cause["ranks"]) == (kind, [2]), result.stderr
    assert all(at(line) in verdict for line in lines), verdict


def test_torchs_own_timeout_still_names_the_absent_rank(ws):
    at = write(
        ws,
        JOINED,
        """
        hasty = dist.new_group()
        dist.barrier()
        if rank == 1:
            hold("never")
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), hasty)
        dist.all_reduce(x, group=hasty)
        """,
    )
    result = ws.muster("run", "-n", "3", "train.py", code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"], cause["where"]) == ("hang", [1], at("os.read(new_files")), result.stderr
    assert "never entered all_reduce #1" in cause["summary"]


def test_hang_timeout_on_cold_ranks_behind_a_wrapper_with_no_recorder(ws):
    write(ws, JOINED, "dist.barrier()\nif rank:\n    hold('never')\ndist.all_reduce(x)\n")
    ws.write("wrap.sh", "#!/bin/sh\npython train.py\nexit $?\n", executable=True)
    flags = "--cold", "--hang-timeout", "3", "--no-python"
    result = ws.muster("run", "-n", "2", *flags, "./wrap.sh", env={"TORCH_FR_BUFFER_SIZE": "0"}, code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [1]), result.stderr
    assert re.search(rf"rank 0 waits in all_reduce \(.*\n  rank 1 on \S+ {HELD}", result.stderr)


def test_a_straggler_is_named(ws):
    write(
        ws,
        JOINED,
        """
        while x[0]:
            time.sleep(0.1 if rank == 1 else 0.01)
            x[0] = not os.path.exists("named")
            dist.all_reduce(x, dist.ReduceOp.MIN)
        dist.destroy_process_group()
        """,
    )
    job = run(ws, "--hang-warn", "1")
    job.says(r"rank 1 on \S+ is steadily the last to arrive .* about [5-9]\d% of their time")
    job.release("named")
    job.finish()


def test_a_rank_that_compiles_is_at_work(ws):
    """The compiler is slowed down, so that it outlasts the timeout on any machine."""
    write(
        ws,
        TORCH,
        """
        import subprocess, torch._dynamo
        def backend(graph, inputs):
            spin = "import time\\nend = time.monotonic() + 6\\nwhile time.monotonic() < end: pass"
            exec(spin)
            subprocess.run([sys.executable, "-c", spin])
            return graph.forward
        step = torch.compile(lambda x: x.sin() + 1, backend=backend)
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1:
            step(x)
            print("compiled", flush=True)
            while True:
                step(x)
        dist.barrier()
        """,
    )
    result = ws.muster("run", "-n", "2", "--hang-timeout", "5", "train.py", code=1)
    assert (result.stdout, ws.why()["cause"]["ranks"]) == ("compiled\n", [1]), result.stderr


def test_two_hosts(ws, rig):
    write(ws, JOINED, "if rank == 1:\n    hold('go')\ndist.barrier()\ndist.destroy_process_group()\n")
    job = Live(ws, *rig.on("n1"), "muster", "run", "--hosts", "n1,n2", "-n", "1", "--hang-warn", "1", "train.py")
    job.says(r"rank 0 waits in barrier #1 .*\n  rank 1 on n2 never entered it, and sleeps")
    assert ws.run(*rig.on("n1"), "muster", "stacks").stdout.startswith("rank 1 on n2 never entered barrier #1")
    job.release("go")
    job.finish()


# The rest need no torch.


def test_every_host_of_a_joined_job_is_told(ws):
    write(ws, HOLDS, "hold('go')\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    homes = [{"MUSTER_HOME": str(ws.home / node)} for node in "01"]
    command = f"muster torchrun --nnodes 2 --master-port {port} --hang-warn 1".split()
    jobs = [Live(ws, *command, f"--node-rank={n}", "train.py", name=f"screen{n}", env=homes[n]) for n in (0, 1)]
    for job in jobs:
        job.says(r"no progress for 1s: ranks 0, 1 on .* sleep in .* in hold")
    leader, follower = (ws.muster("stacks", env=home).stdout for home in homes)
    assert leader.startswith("ranks 0, 1 on")
    assert follower.startswith("rank 1 on")
    assert "For rank 0 too, run this on" in follower
    assert "no answer" not in follower
    jobs[0].release("go")
    for job in jobs:
        job.finish()


def test_without_collectives_only_an_idle_job_is_stalled(ws):
    write(
        ws,
        HOLDS,
        """
        import subprocess
        spin = "import time\\nend = time.monotonic() + 2.5\\nwhile time.monotonic() < end: pass"
        exec(spin)
        subprocess.run([sys.executable, "-c", spin])
        print("worked", flush=True)
        hold("never")
        """,
    )
    assert ws.muster("run", "--hang-timeout", "1.5", "train.py", code=1).stdout == "worked\n"
    assert ws.why()["cause"]["summary"].endswith("in hold")


@pytest.mark.parametrize("seen", [1, 2], ids=["the rank", "its child"])
@pytest.mark.parametrize(("states", "busy"), [("SRSRS", "-----"), ("SRRRS", "--++-")], ids=["polls", "is starved"])
def test_a_process_that_gains_no_cpu_time_is_busy_only_while_it_stays_runnable(monkeypatch, seen, states, busy):
    """The kernel's readings are given, since no test can choose the instant at which a real process is looked at."""
    statuses = {pid: procfs.Status("S", pid - 1, 1, 0.0) for pid in (1, 2)}
    monkeypatch.setattr(procfs, "status", statuses.get)
    table = SimpleNamespace(statuses=statuses, below=lambda root: [2])
    track = RankActivity(SimpleNamespace(pid=1, page=SimpleNamespace(reports=0)), 0, None, None, None)
    found = ""
    for state in states:
        statuses[seen] = statuses[seen]._replace(state=state)
        track.measure_cpu(1, lambda: table)
        found += "+" if track.busy else "-"
    assert found == busy


def test_a_busy_gpu_is_progress(ws, gpu_driver):
    gpu_driver.set(load=90)
    write(ws, HOLDS, f"time.sleep(2.5)\n{gpu_driver.statement(gpu=2, load=0)}\nhold('never')\n")
    env = gpu_driver.env | {"CUDA_VISIBLE_DEVICES": "2"}
    ws.muster("run", "--hang-timeout", "1", "train.py", env=env, code=1)
    assert ws.why()["cause"]["summary"].endswith("in hold")


def test_a_rank_that_takes_the_gil_at_once_still_has_a_stack(ws):
    ws.write("train.py", "import ctypes\nctypes.PyDLL(None).pause()\n")
    ws.muster("run", "--hang-timeout", "1", "train.py", code=1)
    assert ws.why()["cause"]["summary"].endswith("holds the GIL (state S) and sleeps in train.py:2 in <module>")


def test_secrets_are_in_no_stack(ws):
    ws.write("hunter2.py", "import os, signal, time\ntime.sleep(1.5)\nos.kill(os.getpid(), signal.SIGSTOP)\n")
    ws.write("task.yaml", "secrets:\n  KEY: hunter2\nrun: python $KEY.py\n")
    flags = "--hang-timeout", "3", "--shutdown-timeout", "0"
    result = ws.muster("run", *flags, "task.yaml", code=1)
    assert "hunter2" not in result.stderr


def test_waiting_for_musters_own_store_is_no_stall(ws):
    """In a cold start it is started at the first connection, and has its own torch to import."""
    ws.write("lib/torch/__init__.py", "")
    ws.write(
        "lib/torch/distributed/__init__.py",
        """
        import os, socket, time
        def TCPStore(*_, master_listen_fd, **options):
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pass
            socket.socket(fileno=os.dup(master_listen_fd)).accept()[0].send(b".")
        def init_process_group():
            socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))).recv(1)
        """,
    )
    ws.write("train.py", "import torch.distributed\ntorch.distributed.init_process_group()\n")
    ws.muster("run", "--cold", "--hang-timeout", "2", "train.py", env={"PYTHONPATH": str(ws.path / "lib")})


def test_a_torch_without_the_private_api_falls_back_to_stacks(ws):
    """Rank 0 is found in a collective at every sample, and yet the job moves for as long as rank 1 works."""
    ws.write("torch/__init__.py", "")
    ws.write("torch/distributed/__init__.py", "")
    ws.write(
        "torch/distributed/distributed_c10d.py",
        """
        import time
        class _world:
            _default_pg = object()
        def all_reduce():
            time.sleep(1000)
        """,
    )
    write(
        ws,
        HOLDS,
        """
        from torch.distributed import distributed_c10d
        end = time.monotonic() + 2.5
        while rank == 1 and time.monotonic() < end:
            pass
        hold("never") if rank else distributed_c10d.all_reduce()
        """,
    )
    result = ws.muster("run", "-n", "2", "--cold", "--hang-timeout", "1.5", "train.py", code=1)
    assert re.search(rf"rank 0 waits in all_reduce \(.*\n  rank 1 on \S+ {HELD}", result.stderr)


def fake_torch(ws, files):
    for name in ("__init__", "cuda/__init__", "distributed/__init__", "autograd/__init__"):
        ws.write(f"torch/{name}.py", "")
    for name, source in files.items():
        ws.write(f"torch/{name}.py", source)


def test_a_rank_that_spins_in_init_process_group_as_nccl_does_is_waiting(ws):
    source = """
        def init_process_group():
            _new_process_group_helper("nccl")
        def _new_process_group_helper(backend):
            while True:
                pass
    """
    fake_torch(ws, {"distributed/distributed_c10d": source})
    ws.write("train.py", "from torch.distributed import distributed_c10d\ndistributed_c10d.init_process_group()\n")
    ws.muster("run", "-n", "2", "--cold", "--hang-timeout", "1.5", "train.py", code=1)
    assert ws.why()["cause"]["summary"].endswith("entered init_process_group, so suspect a GPU or the network")


def test_replaying_a_cuda_graph_is_progress(ws):
    fake_torch(ws, {"cuda/graphs": "import time\nclass CUDAGraph:\n    def replay(self):\n        time.sleep(0.1)\n"})
    write(
        ws,
        HOLDS,
        """
        from torch.cuda.graphs import CUDAGraph
        muster.progress(0)
        for _ in range(30):
            CUDAGraph().replay()
        hold("never")
        """,
    )
    ws.muster("run", "--cold", "--hang-timeout", "1.5", "train.py", code=1)
    assert ws.why()["cause"]["summary"].endswith("in hold")


def test_a_hook_that_autograd_runs_in_its_own_thread_is_shown(ws):
    source = """
        import _thread, time
        def _engine_run_backward(hook):
            _thread.start_new_thread(hook, ("never",))
            time.sleep(1000)
    """
    fake_torch(ws, {"autograd/graph": source})
    write(ws, HOLDS, "from torch.autograd import graph\ngraph._engine_run_backward(hold)\n")
    ws.muster("run", "--cold", "--hang-timeout", "1", "train.py", code=1)
    assert ws.why()["cause"]["summary"].endswith("in hold")


def test_stacks_do_not_pass_an_earlier_steps_metrics_off_as_the_last_ones(ws):
    script(ws, "muster.progress(3, loss=9); muster.progress(4); ready(); wait('go')", imports="import muster")
    job = Live(ws, "muster", "run", "train.py")
    ws.wait_for("ready0")
    assert "last reported step 4, loss 9 (at step 3)" in ws.muster("stacks").stdout
    job.release("go")
    job.finish()
