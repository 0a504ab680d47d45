"""The notice of a lasting drop in speed, from simulated heartbeats and from a real job."""

import collections
import random
import re

import pytest

from muster.diagnosis.lasting_warnings import LastingWarnings
from muster.diagnosis.slowdown import SlowdownDetector
from muster.protocol import events
from tests.support.harness import Live, hurried


def notices(step_parts, steps, *, ranks=2, seed=0):
    """`step_parts(step)` gives the step's parts: seconds, and what each rank does meanwhile, or all ranks."""
    chance, detector, found = random.Random(seed), SlowdownDetector(), []
    now, next_sample, samples = 0.0, 0.25, 0
    seen = [collections.Counter() for _ in range(ranks)]
    for step in range(steps):
        for seconds, *doing in step_parts(step):
            now += seconds * chance.uniform(0.9, 1.1)
            while next_sample < now:
                samples += 1
                for rank in range(ranks):
                    seen[rank][doing[min(rank, len(doing) - 1)]] += 1
                    if samples % 4 == 0:
                        status = events.RankStatus(rank, step=step, activities=dict(seen[rank]))
                        found += detector.add(status, next_sample)
                        seen[rank].clear()
                next_sample += 0.25 * chance.uniform(0.6, 1.4)
    return [each.text for each in found]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("extra", "text"),
    [
        (("data",), r"ranks now spend (7|8|9)\d% of their time waiting for the DataLoader"),
        (("collectives",), r"ranks now spend \d+% of their time waiting in collectives"),
        (("collectives", "data"), r"rank 1 now spends \d+% of its time waiting for the DataLoader"),
        (("other", "device"), r"the code itself takes longer on rank 0, and `muster profile` shows which lines"),
    ],
)
def test_a_lasting_drop_gets_one_notice_with_its_step_and_what_grew(extra, text, seed):
    (notice,) = notices(lambda step: [(0.04, "other"), (0.16 * (step >= 300), *extra)], 3000, seed=seed)
    found = re.fullmatch(rf"slower since step (\d+): 25 to [45](\.\d)? steps/s; {text}", notice)
    assert found and abs(int(found[1]) - 300) <= 5, notice


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "extra",
    [
        lambda step: (120 * (step % 500 == 499), "other"),
        lambda step: (5 * (step > 600 and step % 50 == 0), "evaluating"),
        lambda step: (5 * (step > 600 and step % 50 == 0), "saving", "collectives"),
        lambda step: (0.1 * (600 < step < 1500), "saving"),
        lambda step: (0.1 * (600 < step < 640) + 100 * (step == 620), "data"),
        lambda step: (0.1 * (step < 200), "data"),
        lambda step: (0.4 * (step % 8 == 0), "data"),
    ],
    ids=["unnamed evaluation", "evaluation", "save on rank 0", "background save", "hiccup", "warm-up", "uneven loader"],
)
def test_pauses_and_hiccups_raise_no_alarm(extra, seed):
    assert notices(lambda step: [(0.04, "other"), extra(step)], 3000, seed=seed) == []


def test_slow_steps_and_a_gradual_decline_are_judged_too():
    assert notices(lambda step: [(7, "other")], 500) == []
    assert len(notices(lambda step: [(7 if step < 100 else 14, "other")], 500)) == 1
    assert len(notices(lambda step: [(0.5 if step < 3000 else 0.5 + (step - 3000) / 4000, "other")], 5000)) == 1


def test_stragglers_and_slowdowns_last_to_the_verdict():
    warnings = LastingWarnings()
    warnings.add(events.Notice("something else"), 1)
    warnings.add(events.Straggling((1,), ("b",), 0.8), 1)
    warnings.add(events.Notice("slower since step 3", "slowdown"), 2)
    slowdown, straggler = warnings.texts
    assert slowdown == "in attempt 2, slower since step 3" and straggler.startswith("rank 1 on b is steadily the last")


@pytest.mark.slow
def test_a_real_loader_that_slows_down_on_one_rank_stays_in_why_after_a_success(ws):
    script = """
        import os, time, torch, torch.distributed as dist

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                for index in range(100_000):
                    time.sleep(0.3 if index >= 300 and os.environ["RANK"] == "1" else 0)
                    yield torch.ones(2)

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(Rows(), num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
            time.sleep(0.05)
            dist.all_reduce(done := torch.tensor([float(os.path.exists("go"))]))
            if done:
                break
    """
    ws.write("train.py", script)
    job = Live(ws, *hurried(diagnosis__slowdown__SHORTEST_DROP=5), "run", "-n", "2", "train.py")
    job.says(r"slower since step (29|30|31)\d: .*; rank 1 now spends \d+% of its time waiting for the DataLoader")
    job.release("go")
    job.finish()
    assert any(warning.startswith("slower since step") for warning in ws.why()["warnings"])
