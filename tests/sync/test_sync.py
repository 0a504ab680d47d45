"""`--sync`, between hosts that each have their own /mnt/local."""

import os
import re
import shutil
import uuid

import pytest

from muster.errors import MusterError
from muster.job.model import Job, Program
from muster.job.plan import Assignment
from muster.sync import snapshot
from muster.sync.listing import list_shipment
from muster.sync.receiver import SyncReceiver
from tests.support.hosts import Rig, muster_on


class Project:
    """A folder at one path on n1 and n2, which is `here` and `there` from outside."""

    def __init__(self, ws, rig):
        self.ws, self.rig, self.name = ws, rig, uuid.uuid4().hex
        self.here, self.there = (rig.local(host) / self.name for host in ("n1", "n2"))
        write(self.here, {"train.py": "import socket; print(socket.gethostname())"})

    def on(self, _):
        return [*self.rig.on("n1"), "env", "-C", f"/mnt/local/{self.name}"]

    def run(self, *flags, code=0):
        return muster_on(self.ws, self, "run", "--hosts", "n2", *flags, "train.py", code=code)

    def sync(self, *flags):
        """How many files were sent."""
        result = self.run("--sync", *flags)
        assert result.stdout == "n2\n"
        return sum(map(int, re.findall(r"shipped (\d+) file", result.stderr)))

    def kept_aside(self):
        return {name: text for each in self.there.glob(".muster-sync/replaced-*") for name, text in tree(each).items()}


@pytest.fixture
def project(ws, rig):
    return Project(ws, rig)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(content))


def tree(root):
    return {
        name: ("link", os.readlink(path)) if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if (path.is_symlink() or path.is_file()) and not (name := str(path.relative_to(root))).startswith(".muster-")
    }


def stamps(root):
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in [root, *root.rglob("*")]}


def test_without_it_the_missing_folder_is_named(project):
    assert "--sync" in project.run(code=1).stderr
    assert not project.there.exists()


def test_it_leaves_out_what_git_would(project):
    rules = {".gitignore": "*.ckpt\n!keep.ckpt\n/top\nout/\n!out/back\n", "sub/.gitignore": "!b.ckpt\r\nlocal\r\n"}
    sent = ["keep.ckpt", "sub/top", "sub/b.ckpt", "local", "sub/out"]
    left = ["a.ckpt", "top", "out/back", "sub/c.ckpt", "sub/local", "mine", "env/pyvenv.cfg", "__pycache__/a.pyc"]
    write(project.here, rules | dict.fromkeys(sent + left, "x") | {".git/info/exclude": "mine\n"})
    project.sync()
    assert tree(project.there).keys() == {"train.py", *rules, *sent}


def test_only_changes_are_sent(project):
    write(project.here, {"big": os.urandom(3 << 20), "edited": "one", "touched": "same"})
    assert project.sync() == 4
    before = stamps(project.there)
    assert project.sync() == 0
    assert stamps(project.there) == before

    status = (project.here / "edited").stat()
    write(project.here, {"edited": "two", "touched": "same"})
    os.utime(project.here / "edited", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.sync() == 1
    assert tree(project.there) == tree(project.here)
    assert project.kept_aside() == {}


def test_only_what_was_shipped_and_is_unchanged_is_deleted(project):
    write(project.here, {"old/deep/module.py": "", "edited": "ours", "already": "same"})
    write(project.there, {"already": "same", "checkpoint": "theirs"})
    project.sync()
    write(project.there, {"edited": "theirs"})
    shutil.rmtree(project.here / "old")
    (project.here / "edited").unlink()
    (project.here / "already").unlink()
    project.sync()
    assert tree(project.there).keys() == {"train.py", "edited", "already", "checkpoint"}
    assert not (project.there / "old").exists(), "an empty folder can still be imported"


def test_what_is_in_the_way_is_kept_aside(project):
    theirs = {"sub/config": b"theirs", "file/inner": b"in a folder", "folder": b"a file"}
    write(project.here, {"sub/config": "ours", "file": "ours", "folder/inner": "ours"})
    write(project.there, theirs)
    assert ".muster-sync/replaced-" in project.run("--sync").stderr
    assert tree(project.there) == tree(project.here)
    assert project.kept_aside() == theirs


def test_a_path_can_change_its_kind(project, tmp_path):
    write(tmp_path, {"outside/inner": "not ours"})
    write(project.here, {"was-file": "1", "was-folder/inner": "2", "to-link/inner": "not ours"})
    (project.here / "was-link").symlink_to(tmp_path / "outside")
    project.sync()
    for name in ("was-file", "was-link"):
        (project.here / name).unlink()
    for name in ("was-folder", "to-link"):
        shutil.rmtree(project.here / name)
    write(project.here, {"was-file/inner": "3", "was-folder": "4", "was-link/inner": "5"})
    (project.here / "to-link").symlink_to(tmp_path / "outside")
    project.sync()
    assert tree(project.there) == tree(project.here)
    assert tree(tmp_path / "outside") == {"inner": b"not ours"}
    assert project.kept_aside() == {}


def test_links_modes_and_odd_names(project):
    names = ["a b", "-rf", "it's $HOME", "line\nbreak", "é☃", os.fsdecode(b"\xff"), "x" * 255, "d/e/f", "tool"]
    write(project.here, {name: name for name in names} | {"empty": ""})
    for name, target in {"near": "a b", "dangling": "/nowhere", "loop": ".", "folder": "d"}.items():
        (project.here / name).symlink_to(target)
    os.mkfifo(project.here / "pipe")
    for mode in (0o755, 0o644, 0o600):
        (project.here / "tool").chmod(mode)
        project.sync()
        assert tree(project.there) == tree(project.here)
        assert (project.there / "tool").stat().st_mode & 0o777 == mode


def test_a_shared_folder_is_untouched(ws, rig):
    ws.write("train.py", "")
    before = stamps(ws.path)
    muster_on(ws, rig, "run", "--hosts", "n1,n2,n3", "--sync", "train.py")
    assert stamps(ws.path) == before


@pytest.mark.root
def test_a_shared_folder_is_untouched_even_if_it_changes_meanwhile(ws):
    ws.write("train.py", "")
    inode = ws.write("log", "listed\n").stat().st_ino
    with Rig(2) as rig:
        # The login comes after the launcher has listed the files, and before the host compares them.
        (rig.own_home("n2") / ".bashrc").write_text(f"cd {ws.path}; echo later >>log; touch new\n")
        muster_on(ws, rig, "run", "--hosts", "n2", "--sync", "train.py")
    assert sorted(os.listdir(ws.path)) == ["log", "new", "train.py"]
    assert (ws.path / "log").stat().st_ino == inode


@pytest.mark.root
def test_a_file_that_changes_on_the_way_is_not_published_unless_it_only_grew(ws):
    with Rig(2) as rig:
        project = Project(ws, rig)
        write(project.here, {"log": "listed\n", "weights": "old"})
        # The login comes after the launcher has listed the files, and before it sends them.
        login = rig.own_home("n2") / ".bashrc"
        login.write_text(f"echo later >>{project.here}/log\n")
        project.sync()
        assert (project.there / "log").read_text() == "listed\n"
        write(project.here, {"weights": "new"})
        login.write_text(f"printf NEW >{project.here}/weights\n")
        result = project.run("--sync", code=1)
        assert "weights changed while it was being shipped" in result.stderr
        assert (result.stdout, (project.there / "weights").read_text()) == ("", "old")
        assert sorted(os.listdir(project.there)) == [".muster-sync", "log", "train.py", "weights"]


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_file_has_no_name_until_it_is_whole(tmp_path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.setattr(os, "O_TMPFILE", 0)  # a folder cannot be opened for writing
    here, there = tmp_path / "here", tmp_path / "there"
    write(here, {"weights": "whole"})
    write(there, {".muster-sync-0123456789ab": "abandoned"})
    os.utime(there / ".muster-sync-0123456789ab", (0, 0))
    shipments = (list_shipment(str(here), str(there), filtered=True),)
    assignment = Assignment(Job(Program("script", "a.py"), str(there)), shipments=shipments)
    receiver = SyncReceiver(assignment, lambda _: None, lambda _: None, pytest.fail)
    receiver.add_chunk(b"who")
    assert os.listdir(there) == [], "a kill at this moment would leave it"
    receiver.add_chunk(b"le")
    receiver.add_chunk(b"")
    assert tree(there) == tree(here)
    assert sorted(path.name for path in there.rglob("*")) == [".muster-sync", "files.json", "weights"]


def test_the_copy_for_slurm_refuses_a_file_that_changes(tmp_path, monkeypatch):
    write(tmp_path, {"weights": "old"})
    listed = list_shipment(str(tmp_path), str(tmp_path), filtered=True)
    write(tmp_path, {"weights": "new"})
    monkeypatch.setattr(snapshot, "list_shipment", lambda *_, **__: listed)
    with pytest.raises(MusterError, match="weights changed"):
        snapshot.snapshot(str(tmp_path), "run")
    assert os.listdir(tmp_path / ".muster-sync") == [".gitignore"]


def test_check_says_that_it_writes_to_the_hosts(ws, project):
    assert "--sync writes to the hosts" in muster_on(ws, project, "check", "--hosts", "n2", "--sync", "train.py").stderr


@pytest.mark.root
def test_a_full_disk_is_a_finding(ws):
    with Rig(2) as rig:
        project = Project(ws, rig)
        write(project.here, {"big": bytes(1 << 20)})
        project.there.mkdir()
        rig.shell("n2", f"mount -t tmpfs -o size=64k tmpfs /mnt/local/{project.name}")
        assert "No space left" in project.run("--sync", code=1).stderr
        rig.shell("n2", f'test -z "$(ls -A /mnt/local/{project.name})"')


@pytest.mark.root
def test_a_slow_link_is_no_loss(ws):
    with Rig(2) as rig:
        project = Project(ws, rig)
        # The list of files alone takes longer than the limit to arrive.
        write(project.here, {f"{number:0200}": "" for number in range(4000)})
        rig.shell("n1", "tc qdisc add dev eth0 root tbf rate 1500kbit burst 16k latency 100ms")
        assert project.sync("--host-timeout", "3") == 4001


def test_a_tracked_file_is_shipped_though_gitignore_matches_it(ws):
    for name, text in {".gitignore": "*.json", "config.json": "{}", "results.json": "{}"}.items():
        ws.write(name, text)
    assert ws.run("sh", "-c", "git init -q && git add -f config.json").returncode == 0
    files = list_shipment(str(ws.path), str(ws.path), filtered=True).files
    assert {file.path for file in files} == {".gitignore", "config.json"}
