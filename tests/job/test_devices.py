"""Which rank gets which device. The GPUs are those of a stand-in for NVIDIA's management library."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.errors import UsageError
from muster.job.devices import choose_share, visible
from muster.job.plan import Host
from tests.support.gpus import DRIVER_NOT_LOADED, UUIDS

SHOW = "import os\nprint(os.environ['RANK'], os.environ['LOCAL_RANK'], repr(os.environ.get('CUDA_VISIBLE_DEVICES')))\n"


@pytest.fixture
def launch(ws, gpu_driver):
    ws.write("show.py", SHOW)
    ws.write("two", "localhost slots=2\n")

    def launch(mask, command, *, gpus=True, code=0):
        gpu_driver.set(init=0 if gpus else DRIVER_NOT_LOADED)
        env = gpu_driver.env | {"CUDA_VISIBLE_DEVICES": mask}
        result = ws.muster(*command.split(), "show.py", env=env, code=code)
        assert not (ws.path / "cuda-was-initialised").exists()
        return result

    return launch


def shown(result):
    return sorted(result.stdout.splitlines())


def share(mask, ranks=None, *, narrow=False, gpus=UUIDS, **host):
    return tuple(choose_share(Host(**host), ranks, mask, lambda: gpus, narrow=narrow))[:2]


@pytest.mark.parametrize(
    ("mask", "command", "ranks", "passed_on", "banner"),
    [
        (None, "run", 4, None, "ranks 0-3 on GPUs 0-3"),
        (None, "torchrun", 1, None, "rank 0 on GPU 0"),
        (None, "deepspeed", 4, "0,1,2,3", "ranks 0-3 on GPUs 0-3"),
        ("1", "deepspeed --num_gpus=1", 1, "1", "rank 0 on GPU 1"),
        ("1", "deepspeed --include localhost:1", 1, "1", "rank 0 on GPU 1"),
        ("3,2", "deepspeed", 2, "3,2", "rank 0 on GPU 3, rank 1 on GPU 2"),
        ("3,2,0", "deepspeed -H two", 2, "3,2", "rank 0 on GPU 3, rank 1 on GPU 2"),
        ("3,2", "torchrun --nproc-per-node gpu", 2, "3,2", "rank 0 on GPU 3, rank 1 on GPU 2"),
        ("3,1,2", "torchrun --exclude localhost:1", 2, "3,2", "rank 0 on GPU 3, rank 1 on GPU 2"),
        (None, "deepspeed -H two --include localhost:2,3", 2, "2,3", "rank 0 on GPU 2, rank 1 on GPU 3"),
        (None, "run --exclude localhost:0,2", 2, "1,3", "rank 0 on GPU 1, rank 1 on GPU 3"),
        ("0", "run --env CUDA_VISIBLE_DEVICES=2,1", 2, "2,1", "rank 0 on GPU 2, rank 1 on GPU 1"),
        ("GPU-cccc,GPU-aaaa-0", "deepspeed", 2, "GPU-cccc,GPU-aaaa-0", "rank 0 on GPU GPU-cccc, rank 1"),
        ("GPU-cccc,GPU-aaaa-0", "deepspeed -i localhost:2", 1, "GPU-cccc", "rank 0 on GPU GPU-cccc"),
        ("MIG-1f,MIG-2e", "deepspeed --num_gpus 1", 1, "MIG-1f", "rank 0 on GPU MIG-1f"),
        ("", "deepspeed", 1, "", "rank 0 on CPU"),
        ("", "deepspeed --num_gpus 2", 2, "", "ranks 0, 1 on CPU"),
        ("-1", "run -n 2", 2, "-1", "ranks 0, 1 on CPU"),
    ],
)
def test_with_four_gpus(launch, mask, command, ranks, passed_on, banner):
    result = launch(mask, command)
    assert shown(result) == [f"{rank} {rank} {passed_on!r}" for rank in range(ranks)]
    assert banner in result.stderr
    *head, _ = result.stderr.splitlines()
    assert 2 <= len(head) <= 3
    assert "warm" in head[-1]


@pytest.mark.parametrize(
    ("mask", "command", "ranks", "passed_on"),
    [
        (None, "run", 1, None),
        (None, "deepspeed --num_gpus 2", 2, "0,1"),
        (None, "deepspeed --include localhost:10,2", 2, "2,10"),
        (None, "deepspeed -H two --exclude localhost:0", 1, "1"),
        ("1", "deepspeed --num_gpus=1", 1, "1"),
        ("3,2", "deepspeed", 2, "3,2"),
        ("", "torchrun --nproc-per-node 2", 2, ""),
    ],
)
def test_without_gpus_the_rules_are_the_same(launch, mask, command, ranks, passed_on):
    result = launch(mask, command, gpus=False)
    assert shown(result) == [f"{rank} {rank} {passed_on!r}" for rank in range(ranks)]
    assert "on CPU" in result.stderr
    assert "GPU" not in result.stderr


@pytest.mark.parametrize(
    ("mask", "command", "gpus", "facts"),
    [
        ("2,3", "deepspeed --include localhost:0", True, ["slot 0", "CUDA_VISIBLE_DEVICES=2,3"]),
        ("2,3", "run --exclude localhost:1", False, ["slot 1", "CUDA_VISIBLE_DEVICES=2,3"]),
        ("", "run --include localhost:0", True, ["slot 0", "CUDA_VISIBLE_DEVICES="]),
        (None, "deepspeed --include localhost:4", True, ["slot 4", "0, 1, 2, 3", "GPUs"]),
        ("1", "torchrun --nproc-per-node 2 --virtual-local-rank", True, ["CUDA_VISIBLE_DEVICES=1"]),
        ("", "torchrun --nproc-per-node gpu", True, ["gpu"]),
    ],
)
def test_a_device_that_is_not_there_starts_nothing(launch, mask, command, gpus, facts):
    result = launch(mask, command, gpus=gpus, code=2)
    assert [fact for fact in facts if fact not in result.stderr] == []
    assert result.stdout == ""


@pytest.mark.parametrize(("mask", "command", "ranks"), [("1", "deepspeed -H two", 2), (None, "run -n 5", 5)])
def test_more_ranks_than_gpus_is_only_a_warning(launch, mask, command, ranks):
    result = launch(mask, command)
    assert len(shown(result)) == ranks
    assert re.search(rf"{ranks} ranks.* {ranks - 1} visible GPU", result.stderr)
    assert f"rank {ranks - 1} on no GPU" in result.stderr


@pytest.mark.parametrize("kind", ["gpu", "auto"])
def test_a_rank_per_gpu_counts_only_those_that_the_filter_leaves(launch, kind):
    assert shown(launch(None, f"torchrun --nproc-per-node {kind} --exclude localhost:1,2")) == [
        "0 0 '0,3'",
        "1 1 '0,3'",
    ]


@pytest.mark.parametrize("start", ["", "--cold"])
def test_a_virtual_local_rank_sees_one_gpu(launch, start):
    assert shown(launch("3,1", f"torchrun {start} --nproc-per-node 2 --virtual-local-rank")) == ["0 0 '3'", "1 0 '1'"]


def test_check_gives_the_file_and_line_that_set_the_mask(ws):
    ws.write("lib/setup.py", "from os import environ\ndef go():\n    environ.update(CUDA_VISIBLE_DEVICES='1')\n")
    ws.write(
        "train.py",
        """
        import os
        from lib import setup
        # os.environ["CUDA_VISIBLE_DEVICES"] = "7"
        before = os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        print(before, os.environ.get("CUDA_VISIBLE_DEVICES"))
        """,
    )
    said = ws.muster("check", "train.py").stderr
    assert sorted(re.findall(r"(\S+:\d+) sets CUDA_VISIBLE_DEVICES", said)) == ["lib/setup.py:3", "train.py:5"]
    result = ws.muster("run", "train.py", env={"CUDA_VISIBLE_DEVICES": "2"})
    assert (result.stdout, "warning" in result.stderr) == ("2 0\n", False)


def test_a_default_for_a_mask_that_is_set_overrides_nothing(ws):
    ws.write("train.py", "import os\nos.environ.setdefault('CUDA_VISIBLE_DEVICES', '0')\n")
    assert "overrides" not in ws.muster("check", "train.py", env={"CUDA_VISIBLE_DEVICES": "2"}).stderr


@pytest.mark.parametrize(
    ("mask", "devices"),
    [
        ("2, 0", ["2", "0"]),
        ("0,2,-1,1", ["0", "2"]),
        ("1,4,2", ["1"]),
        ("1,", ["1"]),
        ("NoDevFiles", []),
        ("MIG-GPU-aaaa-0/1/0", ["MIG-GPU-aaaa-0/1/0"]),
        ("GPU-bbbb,GPU-ffff,GPU-aaaa", ["GPU-bbbb"]),
    ],
)
def test_a_mask_is_read_as_cuda_reads_it(mask, devices):
    assert visible(mask, lambda: UUIDS) == devices


def test_a_filter_may_name_a_gpu_by_uuid():
    assert share("3,1", include=("GPU-bbbb",)) == (1, "1")
    assert share(None, exclude=("GPU-aaaa-0", "3")) == (2, "1,2")


@given(st.permutations("0123"), st.integers(1, 4), st.sets(st.sampled_from("0123"), min_size=1), st.booleans())
def test_filters_stay_inside_the_mask_and_keep_its_order(order, size, slots, has_gpus):
    pool, gpus = order[:size], UUIDS if has_gpus else []
    for kind, expected in (
        ("include", [s for s in pool if s in slots]),
        ("exclude", [s for s in pool if s not in slots]),
    ):
        filters = {kind: tuple(sorted(slots))}
        if slots <= set(pool):
            assert share(",".join(pool), gpus=gpus, **filters) == (len(expected), ",".join(expected))
        else:
            with pytest.raises(UsageError, match=f"slot {min(slots - set(pool))} .*={','.join(pool)}"):
                share(",".join(pool), gpus=gpus, **filters)


@given(st.permutations("0123"), st.integers(0, 4), st.integers(1, 6), st.booleans())
def test_a_count_never_widens_or_reorders_the_mask(order, size, ranks, narrow):
    pool = order[:size]
    assert share(",".join(pool), ranks, narrow=narrow) == (ranks, ",".join(pool[:ranks] if narrow else pool))
