"""`muster data clean` spares what live jobs use, on this host and on others."""

import os
import subprocess
import sys
import time

import pytest

from muster.data.cache import clean, entries, lease, usage
from tests.data.corpora import finish, jsonl, texts
from tests.support.harness import wait_until

JOB = """
    import pathlib, time, fsspec
    from muster import data
    from muster.data.cache import lease, usage
    {setup}
    own = data.open("out/web_text_document")
    for suffix in (".bin", ".idx"):
        fsspec.filesystem("memory").put_file(own.prefix + suffix, "/web" + suffix)
    remote = data.open("memory://web")
    remote[0]
    train = data.gpt_datasets(data.prepare("a.jsonl", "tiny").prefix, seq_len=8, seed=0, num_samples=(9,))[0]
    pathlib.Path("ready").touch()
    time.sleep(100)
"""
ELSEWHERE = "lease._host_id, usage.HEARTBEAT_SECONDS, usage._BEATS_PER_STAMP = lambda: 'elsewhere', 0.05, 1"


@pytest.mark.integration
@pytest.mark.parametrize("setup", ["", ELSEWHERE], ids=["this host", "another host"])
def test_what_a_job_uses_is_spared_until_the_job_is_gone(site, setup):
    def cached():
        return {path for kind in ("corpora", "orders", "downloads", "blocks") for path in site.cache.glob(f"{kind}/*")}

    def make_old(paths):
        for path in paths:
            os.utime(path, (0, 0))

    jsonl(site.path / "a.jsonl", texts(50))
    site.prepare("a.jsonl")
    site.ws.write("job.py", JOB.format(setup=setup))
    job = site.ws.start(sys.executable, "job.py")
    wait_until((site.path / "ready").exists)
    used = cached()
    assert len({path.parent for path in used}) == 4
    if setup:
        make_old(aged := [*used, *site.cache.glob("in-use/[!.]*")])
        wait_until(lambda: all(path.stat().st_mtime for path in aged))
    assert "running job" in site.ws.muster("data", "clean").stderr
    assert "running job" in site.ws.muster("data", "clean", "--delete", str(site.out)).stderr
    assert cached() == used and len(list(site.out.parent.iterdir())) == 3
    job.kill()
    finish(job, -9)
    if setup:
        make_old(site.cache.glob("in-use/*"))
    site.ws.muster("data", "clean")
    site.ws.muster("data", "clean", "--delete", str(site.out))
    assert not list(site.cache.glob("*/[!.]*")) and not list(site.out.parent.iterdir())


def test_a_hold_lasts_as_long_as_its_last_owner_and_outlasts_a_forked_child():
    class Owner:
        pass

    (entry := entries.entry_path("orders", "a" * 32)).mkdir(parents=True)
    owners = [Owner(), Owner()]
    usage.hold(entry, owners[0])
    usage.hold(entry, owners[1])
    if not (child := os.fork()):
        owners.clear()
        os._exit(0)
    os.waitpid(child, 0)
    owners.pop()
    assert [each.busy for each in clean.in_cache(0)] == [True]
    owners.pop()
    assert [each.busy for each in clean.in_cache(0)] == [False]


def test_a_holder_that_dies_as_its_lease_appears_is_taken_over_without_waiting(tmp_path):
    script = (
        "import os, pathlib, sys; from muster.data.cache import lease; "
        "lease.Lease(pathlib.Path(sys.argv[1]))._create(0); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.lease"], check=True)
    assert (tmp_path / "a.lease.0").exists() and not lease.Lease(tmp_path / "a.lease").is_held()


def test_an_empty_lease_expires_sooner(tmp_path, monkeypatch):
    (tmp_path / "a.lease.0").touch()
    waiter, later = lease.Lease(tmp_path / "a.lease"), time.monotonic() + lease.TIMEOUT_SECONDS / 2
    assert waiter.is_held()
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert not waiter.is_held()
