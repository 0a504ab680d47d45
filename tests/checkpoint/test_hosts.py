"""Several hosts: a spare that takes over from memory, hosts' own disks, and a bucket."""

import contextlib
import json
import time

import psutil
import pytest

from tests.checkpoint.conftest import SCRIPT, outcome, saves
from tests.support.harness import Live
from tests.support.hosts import Rig
from tests.support.s3 import S3

pytestmark = pytest.mark.integration


def lose_at(ws, rig, job, step, host):
    """Kills everything of the job on a host, once the script waits at that step."""
    ws.wait_for(f"waiting-{step}")
    for process in rig.processes(host):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.release(f"go-{step}")


def test_a_spare_takes_over_from_memory_and_the_hosts_that_are_left_save_the_last_snapshot(ws, rig, train):
    faults = [[1, 0, 4, "wait"], [2, 0, 7, "wait"]]
    case = {"directory": "out", "kind": "fsdp", "snapshot_every": 1, "pause": 0.3, "faults": faults}
    flags = "--hosts", "n1,n2,n3", "--spares", "1", "-n", "1", "--max-restarts", "1", "--shutdown-timeout", "1"
    job = Live(ws, *rig.on("n1"), "muster", "run", *flags, SCRIPT, json.dumps([case]))
    lose_at(ws, rig, job, 4, "n2")
    lose_at(ws, rig, job, 7, "n3")
    job.finish(1)
    assert outcome("", job.said).starts == [0, 3], job.said
    assert "the last snapshot is saved in" in job.said and saves(ws.path / "out") == [6]
    resumed, whole = train(
        "muster run -n 2", *({"directory": name, "kind": "fsdp"} for name in ("out", "whole"))
    ).results
    assert (resumed["first"], resumed["digest"]) == (6, whole["digest"])


@pytest.mark.slow
def test_fewer_hosts_go_on_from_memory(ws, rig):
    case = {"directory": "out", "kind": "fsdp", "snapshot_every": 1, "pause": 0.3, "faults": [[1, 0, 4, "wait"]]}
    flags = "--hosts", "n1,n2,n3", "--nnodes", "2:3", "-n", "1", "--shutdown-timeout", "1", "--max-restarts", "1"
    job = Live(ws, *rig.on("n1"), "muster", "run", *flags, SCRIPT, json.dumps([case]))
    lose_at(ws, rig, job, 4, "n2")
    assert outcome(job.finish(), job.said).starts == [0, 3]


@pytest.mark.slow
def test_hosts_own_disks_serve_in_any_order_but_all_are_needed(train, rig, ws):
    def run(hosts, *cases, **options):
        return train(f"muster run --hosts {hosts} -n 1", *cases, prefix=rig.on("n1"), **options)

    case = {"directory": f"/mnt/local/{ws.mark}", "save_every": 2, "snapshot_every": 1}
    job = run("n1,n2", case | {"faults": [[1, 1, 6, "raise"]]}, code=1)
    assert "the hosts do not share" in job.said
    assert [saves(rig.local(host) / ws.mark) for host in ("n1", "n2")] == [[2, 4, 5]] * 2
    resumed, whole = run("n2,n1", case, {"directory": "whole"}).results
    assert (resumed["first"], resumed["digest"]) == (5, whole["digest"])
    job = run("n1,n3", case)
    assert "no host of this job has the part of rank 0" in job.said and "every checkpoint" in job.results[0]["error"]


@pytest.mark.slow
def test_saves_work_on_s3_and_on_a_bucket_mount(train, ws, needs_root):
    with Rig(2) as rig:
        store = S3(rig)
        store.mount(ws, "n1")

        def run(*cases, **options):
            return train("muster run -n 2", *cases, prefix=rig.on("n1"), env=store.env, timeout=60, **options)

        for directory in ("s3://rig/by-url", "/mnt/bucket/by-mount"):
            case = {"directory": directory, "kind": "fsdp", "save_every": 2, "snapshot_every": 1, "pause": 0.3}
            job = run(case | {"faults": [[1, 1, 8, "raise"]]}, code=1)
            assert f"is saved in {directory}/step-00000007" in job.said and "warning" not in job.said
            resumed, whole = run(case, {"directory": f"whole-{time.time()}", "kind": "fsdp"}).results
            assert (resumed["first"], resumed["digest"]) == (7, whole["digest"])
        listing = "import s3fs; print(*s3fs.S3FileSystem().glob('rig/*/step-*/manifest.json'))"
        assert ws.run(*rig.on("n1"), "python", "-c", listing, env=store.env).stdout.split() == [
            f"rig/{name}/step-0000000{step}/manifest.json" for name in ("by-mount", "by-url") for step in (6, 8)
        ]
        store.mount(ws, "n1", "--read-only")
        job = run(*({"directory": name, "save_every": 1} for name in ("/mnt/bucket/other", "s3://user:secret@rig/a")))
        assert "cannot write to /mnt/bucket/other: Read-only file system" in job.results[0]["error"]
        assert "cannot write to s3://rig/a" in job.results[1]["error"] and "secret" not in job.results[1]["error"]
        assert not job.starts
