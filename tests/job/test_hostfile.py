"""Hostfiles, host lists, and the hosts that a filter picks."""

import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.errors import UsageError
from muster.job.host_filters import select_hosts
from muster.job.hostfile import parse_host_list, parse_hostfile, read_hostfile

NAMES = st.from_regex(r"([a-z]{1,5}@)?[a-z0-9][a-z0-9_-]{0,8}(\.[a-z0-9]{1,4}){0,3}", fullmatch=True)
LISTS = st.lists(st.tuples(NAMES, st.none() | st.integers(1, 4096)), min_size=1, max_size=5, unique_by=lambda h: h[0])
GAPS = st.text(" \t", max_size=2)
COMMENTS = st.just("") | st.text("ab =:#@4é", max_size=8).map("#".__add__)
SIZE = "import os\nprint(os.environ['WORLD_SIZE'])\n"


def pairs(hosts):
    return [(host.name, host.slots) for host in hosts]


def refusal(function, *args):
    with pytest.raises(UsageError) as caught:
        function(*args)
    return caught.value.render()


def select(include="", exclude="", hosts="a:2,me@b:4,c"):
    return select_hosts(parse_host_list(hosts), include, exclude, {"localhost", "here"})


@st.composite
def lines_of(draw, hosts):
    lines = []
    for name, slots in hosts:
        lines += draw(st.lists(st.builds(str.__add__, GAPS, COMMENTS), max_size=2))
        count = "" if slots is None else draw(st.sampled_from([" slots=", "\tslots=", " \t slots=", ":"])) + str(slots)
        lines.append(draw(GAPS) + name + count + draw(GAPS) + draw(COMMENTS))
    return lines


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("hostfile") / "hosts"


@given(LISTS, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]), st.integers(0, 2), st.data())
def test_every_spelling_gives_the_same_hosts_in_order(path, hosts, newline, encoding, last_newlines, data):
    path.write_bytes((newline.join(data.draw(lines_of(hosts))) + newline * last_newlines).encode(encoding))
    assert pairs(read_hostfile(str(path))) == hosts


@given(LISTS, st.sampled_from([" lots=8", " slots:8", " slot=8", " slots 8", "=8", " slots=8x"]), st.data())
def test_a_bad_line_gets_its_number_and_a_fix_that_works(hosts, typo, data):
    lines = data.draw(lines_of(hosts))
    index = data.draw(st.integers(0, len(lines)))
    lines.insert(index, f"the-odd-one-out{typo}")
    text = refusal(parse_hostfile, "\n".join(lines), "my/hosts")
    assert f"my/hosts:{index + 1}:" in text
    lines[index] = re.search(r"the-odd-one-out slots=(8|N)$", text)[0].replace("N", "8")
    assert ("the-odd-one-out", 8) in pairs(parse_hostfile("\n".join(lines), "my/hosts"))


@given(st.text() | st.lists(st.sampled_from([*"a-@:[]%=#., \n\t0٣²\0", "slots=", "9" * 30])).map("".join))
def test_any_text_is_read_or_refused_and_no_name_could_be_an_option(text):
    try:
        hosts = parse_hostfile(text, "hosts")
    except UsageError as error:
        assert "hosts" in error.message
        assert error.hint
    else:
        assert hosts
        assert all(re.fullmatch(r"[^-\s\0][^\s\0]*", host.name) for host in hosts)


@given(st.lists(st.sampled_from([*"abc@:,0 1-²", "me@", "GPU-1", "9" * 30])).map("".join), st.booleans())
def test_any_filter_is_refused_or_leaves_listed_hosts_in_order(text, include):
    try:
        names = [host.name for host in (select(include=text) if include else select(exclude=text))]
    except UsageError as error:
        assert error.hint
    else:
        assert names
        assert names == [name for name in ("a", "me@b", "c") if name in names]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("node-1 slots=4 max_slots=8", ("node-1", 4)),
        ("10.0.0.1:2", ("10.0.0.1", 2)),
        ("first.last@node.example:2", ("first.last@node.example", 2)),
        ("[::1]:2", ("[::1]", 2)),
        ("fd00::2 slots=2", ("fd00::2", 2)),
    ],
)
def test_addresses_and_trailing_text(line, host):
    assert pairs(parse_hostfile(line, "hosts")) == [host]


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (b"a:1\n\nA slots=2\n", ["hosts:3", "hosts:1", "twice"]),
        (b"# none\n\n", ["no host"]),
        (b"a:22022\n", ["hosts:1", "22022"]),
        (b"a slots=-1\n", ["hosts:1"]),
        (b"a slots=2.5\n", ["hosts:1"]),
        (b"a b\n", ["hosts:1"]),
        (b"-v\n", ["hosts:1"]),
        ("a slots=2\n".encode("utf-16"), ["UTF-8"]),
    ],
)
def test_what_is_refused(path, content, facts):
    path.write_bytes(content)
    text = refusal(read_hostfile, str(path))
    assert [fact for fact in [str(path), *facts] if fact not in text] == []


def test_filters_pick_hosts_in_the_lists_order():
    assert [(host.name, host.include) for host in select("c@a:1,0,1")] == [("a", ("1", "0")), ("c", ())]
    assert [(host.name, host.exclude) for host in select(exclude="a@b:3")] == [("me@b", ("3",)), ("c", ())]
    assert [(host.name, host.include) for host in select("me@b:2")] == [("me@b", ("2",))]
    assert pairs(select(hosts="a:0,b:1")) == [("b", 1)]


@pytest.mark.parametrize("hosts", ["here:2", "me@here:2"])
def test_any_name_of_this_machine_picks_it(hosts):
    assert [host.include for host in select("localhost:1", hosts=hosts)] == [("1",)]


def test_filters_that_cannot_be_met():
    assert "no host" in refusal(select, "", "a@b@c")
    assert "0-1" in refusal(select, "a:0-1")
    assert "--exclude" in refusal(select, "a", "b")


@pytest.mark.parametrize(
    ("command", "name"), [("run", "localhost"), ("torchrun", "someone@127.0.0.1"), ("deepspeed", socket.gethostname())]
)
def test_a_hostfile_that_names_only_this_machine_needs_no_ssh(ws, command, name):
    ws.write("hosts", f"\ufeff# mine\r\n\r\n{name}\tslots=3  # three\r\n\r\n".encode())
    ws.write("size.py", SIZE)
    for program in ("ssh", "pdsh"):
        ws.write(f"bin/{program}", "#!/bin/sh\ntouch used\nexit 255\n", executable=True)
    env = {"PATH": f"{ws.path}/bin:{ws.env['PATH']}"}
    assert ws.muster(command, "--hostfile", "hosts", "size.py", env=env).stdout.split() == ["3"] * 3
    assert not (ws.path / "used").exists()


def test_a_count_on_the_command_line_beats_the_lists(ws):
    ws.write("hosts", "localhost slots=3\n")
    ws.write("size.py", SIZE)
    assert ws.muster("deepspeed", "-H", "hosts", "--num_gpus", "2", "size.py").stdout.split() == ["2"] * 2
    assert ws.muster("run", "--hosts", "localhost:3", "-n", "1", "size.py").stdout.split() == ["1"]


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        ("deepspeed --hostfile missing", ["missing"]),
        ("run --hostfile .", ["directory"]),
        ("torchrun --hostfile typo", ["typo:2", "localhost slots=8"]),
        ("run --hostfile hosts --hosts localhost", ["--hosts", "--hostfile"]),
        ("deepspeed --exclude worker-1:0", ["worker-1", "no hostfile", "localhost"]),
        ("deepspeed -H hosts --include worker-1", ["worker-1", "hostfile hosts", "localhost (2 slots)"]),
        ("deepspeed -H hosts --exclude localhost:5", ["slot 5", "0, 1", "hostfile hosts"]),
        ("run --hosts localhost:2 --include localhost:0,1,2", ["--hosts", "2 slots"]),
        ("deepspeed -H hosts --exclude localhost:0,1", ["no slot"]),
    ],
)
def test_a_wrong_list_or_filter_starts_nothing(ws, command, facts):
    ws.write("hosts", "localhost slots=2\n")
    ws.write("typo", "# mine\nlocalhost lots=8\n")
    ws.write("size.py", SIZE)
    result = ws.muster(*command.split(), "size.py", code=2)
    assert [fact for fact in facts if fact not in result.stderr] == []
    assert result.stdout == ""
