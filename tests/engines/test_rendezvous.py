"""Hosts that something else started. Where a test plays a host itself, it speaks to its own job over loopback."""

import contextlib
import hmac
import json
import signal
import socket
import struct

import pytest

from muster.engines.rendezvous import PROTOCOL
from muster.job.model import Job, Program
from muster.job.plan import Assignment, Placement
from muster.protocol import commands, events, handshake
from muster.protocol.channel import Decoder, frame
from muster.protocol.stacks import Error, Frame, OomKill, Stack
from muster.protocol.verdict import Cause, Verdict
from tests.support.harness import wait_until
from tests.support.hosts import Rig
from tests.support.steps import finish, script

pytestmark = pytest.mark.integration

SHOW = """
    import json, os, sys
    print(json.dumps({**os.environ, "argv": sys.argv[1:]}))
"""
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print("total", int(total))
    dist.destroy_process_group()
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def node(ws, port):
    ws.write("train.py", SHOW)

    def node(rank, *flags, size=2, program="train.py", launcher=("muster", "torchrun"), env=None):
        meeting = ["--nnodes", str(size), "--node-rank", str(rank), "--master-port", str(port)]
        env = {"MUSTER_HOME": str(ws.home / str(rank))} | (env or {})
        return ws.start(*launcher, *meeting, *flags, program, env=env)

    return node


def outputs(*jobs):
    results = [job.communicate(timeout=100) for job in jobs]
    assert [job.returncode for job in jobs] == [0] * len(jobs), results
    return [line for stdout, _ in results for line in stdout.splitlines()]


def ranks(*jobs):
    return sorted(map(json.loads, outputs(*jobs)), key=lambda env: env["RANK"])


def await_line(job, text):
    while text not in (line := job.stderr.readline()):
        assert line, f"it ended without saying {text!r}"
    return line


def connect(port):
    def attempt():
        with contextlib.suppress(ConnectionError):
            return socket.create_connection(("127.0.0.1", port), timeout=60)

    return wait_until(attempt)


class Peer:
    def __init__(self, connection):
        self.connection = connection
        self.messages = self._read()

    def _read(self):
        decoder = Decoder()
        with contextlib.suppress(ConnectionError):
            while data := self.connection.recv(1 << 16):
                yield from decoder.feed(data)

    def send(self, *messages):
        with contextlib.suppress(ConnectionError):
            self.connection.sendall(b"".join(map(frame, messages)))

    def expect(self, kind):
        return next(message for message in self.messages if isinstance(message, kind))

    def join(self, proof=""):
        self.expect(handshake.Greeting)
        self.send(handshake.Hello("none", 1, "2", "train.py", "peer", "its-run", "nonce", proof))
        return next(self.messages)


def test_static_variables_are_those_of_torchrun(node):
    def variables(*launcher):
        found = ranks(*(node(rank, "--nproc-per-node", str(2 - rank), launcher=launcher) for rank in (1, 0)))
        prefixes = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "MASTER_", "TORCHELASTIC_", "OMP_", "argv")
        return [{k: v for k, v in env.items() if k.startswith(prefixes) and "ERROR_FILE" not in k} for env in found]

    ours = variables("muster", "torchrun")
    assert [(env["RANK"], env["GROUP_RANK"]) for env in ours] == [("0", "0"), ("1", "0"), ("2", "1")]
    assert ours == variables("torchrun")


def test_static_hosts_train_together(ws, rig, port):
    ws.write("train.py", ALL_REDUCE)
    command = ["muster", "torchrun", "--nnodes=2", "--master-addr=n1", f"--master-port={port}"]
    jobs = [ws.start(*rig.on(f"n{rank + 1}"), *command, f"--node-rank={rank}", "train.py") for rank in (1, 0)]
    assert outputs(*jobs) == ["total 2"] * 2


def test_c10d_numbers_hosts_as_they_arrive(ws, rig, port):
    ws.write("train.py", SHOW)
    command = ["muster", "torchrun", "--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=n2:{port}", "--rdzv-id=7"]
    found = ranks(*(ws.start(*rig.on(host), *command, "train.py") for host in ("n1", "n2", "n3")))
    assert [env["RANK"] for env in found] == ["0", "1", "2"]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"], env["TORCHELASTIC_RUN_ID"]) for env in found}) == 1


def test_a_range_of_hosts_starts_at_last_call(ws, port):
    ws.write("train.py", SHOW)
    env = {"PET_NNODES": "2:4", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}"}
    env |= {"PET_RDZV_CONF": "last_call_timeout=0.1", "PET_NPROC_PER_NODE": "2"}
    found = ranks(*(ws.start("muster", "torchrun", "train.py", env=env) for _ in range(2)))
    assert [(env["RANK"], env["WORLD_SIZE"]) for env in found] == [(str(rank), "4") for rank in range(4)]


def test_deepspeed_without_ssh(ws, rig, port):
    ws.write("train.py", SHOW)
    ws.write("hostfile", "n1 slots=1\nn2 slots=2\n")
    command = ["muster", "deepspeed", "-H", "hostfile", "--no_ssh", "--master_addr=10.77.0.1", f"--master_port={port}"]
    found = ranks(*(ws.start(*rig.on(f"n{i + 1}"), *command, f"--node_rank={i}", "train.py") for i in (0, 1)))
    assert [env["CROSS_RANK"] for env in found] == ["0", "1", "1"]
    assert [env["argv"] for env in found] == [["--local_rank=0"], ["--local_rank=0"], ["--local_rank=1"]]
    assert {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in found} == {("10.77.0.1", str(port))}


@pytest.mark.parametrize(
    ("body", "code", "kind"),
    [("sys.exit(7) if RANK == 1 else None if RANK == 2 else idle()", 7, "exit"), ("import absent", 1, "check")],
)
def test_every_host_gives_the_same_verdict(ws, node, body, code, kind):
    script(ws, body)
    results = [finish(job) for job in [node(rank, size=3) for rank in range(3)]]
    assert [status for status, _ in results] == [code] * 3
    assert len({stderr[stderr.index("muster: job failed") :] for _, stderr in results}) == 1
    assert {ws.why(env={"MUSTER_HOME": str(ws.home / str(rank))})["cause"]["kind"] for rank in range(3)} == {kind}


def test_a_restart_takes_in_every_host(ws, node):
    script(ws, "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    sys.exit(3) if RANK else idle()\nprint(RANK)")
    assert outputs(node(0, "--max-restarts=1"), node(1, "--max-restarts=1")) == ["0", "1"]


def test_the_leader_profiles_a_joined_host_and_hears_of_its_loss(ws, node):
    script(ws, "muster.progress(3, loss=float('nan') if RANK else 1); ready(); wait('go')", imports="import muster")
    jobs = [node(0), node(1)]
    ws.wait_for("ready0", "ready1")
    (leader,) = ws.home.glob("0/runs/*/")
    assert json.loads(ws.muster("profile", "--seconds=0.3", "--json", leader).stdout)["not_sampled"] == []
    ws.write("go", "")
    for code, said in map(finish, jobs):
        assert code == 0 and "warning: the loss became nan at step 3, first on rank 1" in said


def test_a_signal_to_one_host_stops_all(ws, node):
    script(ws, "ready(); idle()")
    jobs = [node(0), node(1)]
    ws.wait_for("ready0", "ready1")
    jobs[1].send_signal(signal.SIGTERM)
    assert [finish(job)[0] for job in jobs] == [143, 143]


@pytest.mark.root
def test_each_survivor_says_that_the_leader_is_lost(ws):
    script(ws, "ready(); idle()")
    command = ["muster", "torchrun", "--nnodes=3", "--master-addr=n1", "--host-timeout=3"]
    with Rig(3) as rig:
        jobs = [ws.start(*rig.on(f"n{rank + 1}"), *command, f"--node-rank={rank}", "train.py") for rank in range(3)]
        ws.wait_for("ready0", "ready1", "ready2")
        rig.do("off", "n1")
        for job in jobs[1:]:
            code, stderr = finish(job)
            assert code == 1
            assert "lost n1" in stderr


def test_the_roll_call_names_who_is_absent(node):
    jobs = [node(0, size=3), node(2, size=3)]
    for job in jobs:
        assert "(2)" in await_line(job, "rank 1 not yet arrived")
    assert len(outputs(*jobs, node(1, size=3))) == 3


@pytest.mark.parametrize(("rank", "text"), [(0, "rank 1 not yet arrived"), (1, "never reached")])
def test_waiting_ends_at_the_timeout(node, rank, text):
    code, stderr = finish(node(rank, "--rdzv-conf=timeout=0.5"))
    assert code == 1
    assert text in stderr


@pytest.mark.parametrize(
    ("hosts", "text"),
    [([(1, 3), (1, 3)], "both claim node rank 1"), ([(0, 3)], "both claim node rank 0"), ([(1, 2)], "3 and 2")],
)
def test_hosts_that_disagree_are_named_at_once(node, hosts, text):
    for job in [node(0, size=3), *(node(rank, size=size) for rank, size in hosts)]:
        code, stderr = finish(job)
        assert code == 2
        assert text in stderr


def test_strangers_do_not_disturb_the_job(ws, node, port):
    token = {"MUSTER_TOKEN": "right"}
    leader = node(0, env=token)
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(connect(port))
        deep = b"[" * 2000
        junk = [b"GET / HTTP/1.1\r\n\r\n", struct.pack("<IB", 1 << 19, 1), struct.pack("<IB", len(deep), 1) + deep]
        for data in [*junk, frame(events.Interrupted(9)), frame(events.Output(0, 1, b"forged\n"))]:
            peer = Peer(stack.enter_context(connect(port)))
            peer.connection.sendall(data)
            assert all(isinstance(message, handshake.Greeting) for message in peer.messages)
        assert isinstance(Peer(stack.enter_context(connect(port))).join("\udc80"), handshake.Rejected)
        ws.write("other.py", "")
        for stranger, text in [
            (node(1, env={"MUSTER_TOKEN": "wrong"}), "MUSTER_TOKEN"),
            (node(1), "MUSTER_TOKEN"),
            (node(1, "--rdzv-id=other", env=token), "another job"),
            (node(1, size=4, program="other.py", env=token), "another program"),
        ]:
            code, stderr = finish(stranger)
            assert code == 2
            assert text in stderr
        assert len(ranks(leader, node(1, env=token))) == 2


def test_a_host_with_a_token_does_not_join_a_job_without_one(node):
    leader = node(0)
    code, stderr = finish(node(1, env={"MUSTER_TOKEN": "secret"}))
    assert code == 2
    assert "MUSTER_TOKEN" in stderr
    assert len(ranks(leader, node(1))) == 2


ERROR = Error("", "\x1b[2J", (Frame("\0", -1, ""),))
ODD_VERDICT = Verdict("", "running", 256, -1, -1.0, Cause("exit", "", "", (99, -5)))
NONSENSE = {
    "others' ranks": [events.Exited(0, 5), events.Exited(-1, 1), events.Raised(1 << 70, ERROR), Stack(9, ())],
    "huge status": [events.Exited(1, 1 << 70)],
    "status that wraps to 0": [events.Exited(1, 256)],
    "unknown signal": [events.Exited(1, -9999, peak=-1, memory=OomKill("host", -1, None))],
    "empty error": [events.Raised(1, ERROR), events.Exited(1, 1)],
    "inner verdict": [events.Exited(1, 1, inner=ODD_VERDICT)],
    "interruption": [events.Interrupted(1 << 40)],
    "interruption by 0": [events.Interrupted(-128)],
    "broke well": [events.InternalError("", status=0)],
    "loss": [events.HostLost("\x1b[2J")],
    "out of turn": [
        events.Cleared(),
        events.Arrived("", -1),
        events.Checked((events.Finding("fatal", ""),)),
        events.Started((-1,), seconds=-1.0),
        events.StoreOpened("", -1),
        events.Probed((events.ProbeResult(99, "", ""),)),
        events.FilesWanted((5,)),
        events.Output(0, 9, b"forged\n"),
        events.Notice("\x1b[2J"),
        Verdict("", "succeeded", 0, 1, 0.0),
    ],
}


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("what", NONSENSE)
def test_nonsense_from_a_member_ends_in_a_verdict(ws, node, port, what, started):
    script(ws, "idle()")
    leader = node(0, "--shutdown-timeout=1")
    with connect(port) as connection:
        peer = Peer(connection)
        assert isinstance(peer.join(), handshake.Welcome)
        if started:
            peer.send(events.Arrived("peer", 1), events.Checked())
            peer.expect(commands.Start)
        peer.send(*NONSENSE[what])
        connection.shutdown(socket.SHUT_WR)
        stdout, stderr = leader.communicate(timeout=60)
    verdict = ws.why(env={"MUSTER_HOME": str(ws.home / "0")})
    assert leader.returncode == verdict["exit_code"] != 0
    assert verdict["cause"]["kind"] != "unknown"
    assert not any(text in stdout + stderr for text in ("Traceback", "forged", "\x1b"))


@pytest.fixture
def lead(port):
    """Plays the leader, as far as the follower's hello."""
    with socket.create_server(("127.0.0.1", port)) as listener, contextlib.ExitStack() as stack:
        listener.settimeout(60)

        def lead():
            peer = Peer(stack.enter_context(listener.accept()[0]))
            peer.send(handshake.Greeting(PROTOCOL, "ours", "instance"))
            return peer, peer.expect(handshake.Hello)

        yield lead


def test_a_follower_takes_no_program_from_its_leader(ws, node, lead):
    follower = node(1)
    peer, _ = lead()
    peer.send(handshake.Welcome(""))
    peer.expect(events.Checked)
    other = Job(Program("executable", "touch", ("forged",)), str(ws.path), ranks_per_host=1, env={"FORGED": "1"})
    peer.send(
        commands.Assign(Assignment(other)),
        commands.FileChunk(b"x"),
        commands.Stop(1 << 40, -1.0),
        commands.OpenStore(),
    )
    peer.send(events.Planned(1, (events.PlannedHost("a", 0, 1 << 70),)), commands.Start(Placement(1, 0, 2, 0, 2)))
    peer.send(events.Planned(1, (events.PlannedHost("a", 0, 1), events.PlannedHost("b", 1, 1))))
    peer.send(commands.Start(Placement(1, 1, 2, -5, 2)), commands.Start(Placement(1, 1, 2, 1, 2, "$(forged)", 1234)))
    assert peer.expect(events.Exited)[:2] == (1, 0)
    peer.send(commands.Stop(None, 10.0))
    peer.expect(events.Cleared)
    peer.send(Verdict("theirs", "succeeded", 0, 1, 1.0))
    peer.connection.close()
    (env,) = ranks(follower)
    assert (env["RANK"], env["MASTER_ADDR"], env.get("FORGED")) == ("1", "127.0.0.1", None)
    assert not (ws.path / "forged").exists()


def test_a_leader_must_prove_the_token_too(node, lead):
    follower = node(1, env={"MUSTER_TOKEN": "secret"})
    peer, hello = lead()
    assert hello.proof == hmac.new(b"secret", f"follower ours {hello.nonce}".encode(), "sha256").hexdigest()
    peer.send(handshake.Welcome(hello.proof))
    code, stderr = finish(follower)
    assert code == 2
    assert "MUSTER_TOKEN" in stderr


def c10d(ws, rig, host, endpoint, size):
    flags = f"--nnodes={size}", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"
    return ws.start(*rig.on(host), "muster", "torchrun", *flags, "train.py", env={"MUSTER_HOME": str(ws.home / host)})


def test_c10d_numbers_hosts_by_name_whichever_leads_and_however_they_arrive(ws, rig):
    ws.write("train.py", ALL_REDUCE + '    import os, socket; print(os.environ["RANK"], socket.gethostname())')
    jobs = [c10d(ws, rig, host, "n2:29431", 3) for host in ("n2", "n3")]
    await_line(jobs[0], "2 of 3 hosts have arrived")
    lines = outputs(*jobs, c10d(ws, rig, "n1", "n2:29431", 3))
    assert sorted(lines) == ["0 n1", "1 n2", "2 n3", *["total 3"] * 3]


@pytest.mark.root
@pytest.mark.parametrize("name", ["n1.train", "leader"])
def test_c10d_survives_a_dns_record_that_comes_late(ws, name):
    ws.write("train.py", SHOW)
    with Rig(2) as hosts:
        jobs = [c10d(ws, hosts, host, name, 2) for host in ("n1", "n2")]
        await_line(jobs[1], "that name does not resolve")
        for host in ("n1", "n2"):
            hosts.shell(host, f"echo 10.77.0.1 {name} >>/etc/hosts")
        assert [env["RANK"] for env in ranks(*jobs)] == ["0", "1"]
