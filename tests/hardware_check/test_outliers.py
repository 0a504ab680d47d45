"""Pairing and blame, on simulated hosts."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.hardware_check import outliers
from muster.hardware_check.outliers import AllReduce, Matmul, Network


def simulate(count, speed):
    """`speed(pair, round)` is a bandwidth, or 0 for a failure. Returns the blamed hosts and links, and the rounds."""
    hosts, results = list(range(count)), []
    for number in itertools.count():
        network = Network(hosts, results)
        if not (pairs := network.next_round(number)):
            break
        members = [host for pair in pairs for host in pair]
        assert len(members) == len(set(members))
        for pair in pairs:
            bandwidth = speed(pair, number)
            results.append(AllReduce(pair, "nccl", bandwidth, "" if bandwidth else "broken"))
    blamed = {host: each.status for host, each in network.judge_hosts().items() if each.status != "ok"}
    return blamed, {pair: each.status for pair, each in network.judge_links().items()}, number


@given(st.data(), st.integers(3, 33), st.integers(0, 99))
def test_bad_hosts_are_named_and_their_partners_are_not(data, count, seed):
    bad = data.draw(st.dictionaries(st.integers(0, count - 1), st.sampled_from([0, 0.5]), max_size=count // 2))
    noise = random.Random(seed)
    blamed, links, _ = simulate(count, lambda pair, _: min(bad.get(h, 1) for h in pair) * noise.uniform(0.85, 1))
    assert blamed == {host: "slow" if speed else "failed" for host, speed in bad.items()}
    assert not links


@pytest.mark.parametrize(("count", "rounds"), [(2, 1), (3, 3), (4, 3), (7, 3), (256, 3)])
def test_healthy_hosts_take_three_rounds_at_most(count, rounds):
    assert simulate(count, lambda *_: 1) == ({}, {}, rounds)


def test_one_host_has_no_pair():
    assert simulate(1, lambda *_: 1) == ({0: "untested"}, {}, 0)


def test_of_two_hosts_neither_is_blamed():
    assert simulate(2, lambda *_: 0)[:2] == ({0: "untested", 1: "untested"}, {(0, 1): "failed"})


@pytest.mark.parametrize("count", [3, 4, 9])
@pytest.mark.parametrize("slow_round", [0, 1, 2])
def test_a_slow_moment_is_no_outlier(count, slow_round):
    assert simulate(count, lambda _, number: 0.1 if number == slow_round else 1)[:2] == ({}, {})


@pytest.mark.parametrize(("speed", "status"), [(0.1, "slow"), (0, "failed")])
def test_a_bad_path_between_two_good_hosts_is_a_link(speed, status):
    assert simulate(4, lambda pair, _: speed if pair == (1, 2) else 1)[:2] == ({}, {(1, 2): status})


def test_a_device_is_compared_with_its_own_model_and_measured_three_times():
    speeds = [("H100", 700), ("H100", 500), ("H100", 690), ("A100", 270)]
    matmuls = [Matmul(rank, 0, model, flops=flops) for rank, (model, flops) in enumerate(speeds)]
    assert outliers.next_matmuls(matmuls) == outliers.next_matmuls([*matmuls, matmuls[1]]) == [1]
    assert outliers.next_matmuls([*matmuls, matmuls[1], matmuls[1]]) == []
    assert [each.status for each in outliers.judge_devices(matmuls).values()] == ["ok", "slow", "ok", "ok"]
    assert outliers.judge_devices([*matmuls, matmuls[1]._replace(flops=680)])[1].status == "ok"
    assert outliers.judge_devices([*matmuls, Matmul(1, 0, error="ECC")])[1].status == "failed"
