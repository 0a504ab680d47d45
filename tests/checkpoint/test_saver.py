"""One process with no launcher: kinds of state, damage, mistakes, and two writers."""

import collections
import json
import random

import pytest
import torch
from torch import nn

from muster import checkpoint
from muster.checkpoint.snapshots.interval import Interval
from tests.checkpoint.conftest import saves

pytestmark = pytest.mark.integration


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def save(directory, *steps, **options):
    held = Holder()
    with checkpoint.Saver(directory, {"held": held}, save_every=1, **options) as saver:
        saver.load()
        for step in steps:
            held.value = {"step": torch.full((1000,), step)}
            saver.step(step)


def load(directory, state=None):
    with checkpoint.Saver(directory, state or {"held": Holder()}) as saver:
        return saver.load()


def random_value(chance, depth=0):
    kind = chance.randrange(5 if depth < 3 else 2)
    if kind == 0:
        shape = [chance.randrange(4) for _ in range(chance.randrange(3))]
        dtype = chance.choice([torch.bool, torch.int64, torch.bfloat16, torch.complex64, torch.float8_e4m3fn])
        tensor = (torch.rand(shape) * 9).to(dtype)
        return tensor.t() if chance.random() < 0.5 else tensor
    if kind == 1:
        return chance.choice([None, 2**80, 0.1, "é\udc80", b"\0", [1, 2], (), collections.Counter([3, 3])])
    items = [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    keys = chance.sample([1, "1", "a", "a.1", "1.a", ("a", 1), ""], len(items))
    return [items, tuple(items), dict(zip(keys, items, strict=True))][kind - 2]


def test_any_nested_state_comes_back_with_its_types(tmp_path):
    chance = random.Random(0)
    values = {str(index): random_value(chance) for index in range(300)} | {"sparse": torch.eye(2).to_sparse()}
    with checkpoint.Saver(tmp_path, {name: Holder(value) for name, value in values.items()}) as saver:
        saver.save()
    loaded = {name: Holder() for name in values}
    load(tmp_path, loaded)
    assert {name: repr(each.value) for name, each in loaded.items()} == {k: repr(v) for k, v in values.items()}


def test_a_compiled_model_with_tied_weights_loads_into_a_plain_one(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model, torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1), momentum=0.9)

    (first, optimizer), (second, other) = build(), build()
    first(torch.tensor([1])).sum().backward()
    optimizer.step()
    first[1] = torch.compile(first[1])
    with checkpoint.Saver(tmp_path, {"model": torch.compile(first), "optimizer": optimizer}) as saver:
        saver.save()
    load(tmp_path, {"optimizer": other, "model": second})
    assert second[1].weight is second[0].weight and torch.equal(second[0].weight, first[0].weight)
    assert repr(other.state_dict()) == repr(optimizer.state_dict())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda part: part.write_bytes(part.read_bytes().replace(b"\x02" + bytes(7), b"\x03" + bytes(7))), "checksum"),
        (lambda part: part.write_bytes(part.read_bytes()[:-1]), "checksum"),
        (lambda part: part.write_bytes(b""), "checksum"),
        (lambda part: part.unlink(), "no host of this job has the part of rank 0"),
        (lambda part: part.with_name("manifest.json").write_text("{"), "its manifest.json is missing or damaged"),
    ],
)
def test_a_damaged_save_is_skipped_and_displaces_no_good_one(tmp_path, capsys, damage, reason):
    save(tmp_path, 1, 2)
    damage(next(tmp_path.glob("step-*2/*.distcp")))
    assert load(tmp_path) == 1 and reason in capsys.readouterr().err
    save(tmp_path, 3)
    assert saves(tmp_path) == [1, 3]
    for part in tmp_path.glob("*/*.distcp"):
        part.unlink()
    with pytest.raises(checkpoint.CheckpointError, match=r"every checkpoint in .* is damaged"):
        load(tmp_path)


@pytest.mark.parametrize("manifest", [None, ""])
def test_a_save_that_was_cut_short_does_not_count_and_is_cleared_away(tmp_path, capsys, manifest):
    save(tmp_path, 5)
    path = tmp_path / "step-00000005/manifest.json"
    path.unlink() if manifest is None else path.write_text(manifest)
    assert load(tmp_path) == 0 and not capsys.readouterr().err
    save(tmp_path, 1)
    assert [each.name for each in tmp_path.glob("step-*")] == ["step-00000001"]


@pytest.mark.parametrize("step", [2, 9])
@pytest.mark.parametrize("is_paused_after_its_check", [False, True])
def test_an_old_attempt_cannot_commit_over_a_newer_one(tmp_path, step, is_paused_after_its_check):
    old = checkpoint.Saver(tmp_path, {"held": Holder("old")}, keep=1)
    old.step(1)
    save(tmp_path, 2)
    if is_paused_after_its_check:
        old._saves.directory.newest_generation = lambda: 1
    old.step(step)
    if is_paused_after_its_check and step == 9:
        old.save(wait=True)
    else:
        with pytest.raises(checkpoint.CheckpointError, match="a later attempt or another job has started to write"):
            old.save(wait=True)
    held = Holder()
    assert load(tmp_path, {"held": held}) == 2 and held.value["step"][0] == 2


def test_an_average_that_starts_as_the_weights_is_not_loaded_over_them(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    with checkpoint.Saver(tmp_path, {"model": first, "average": Holder({"weight": first.weight * 2})}) as saver:
        saver.save()
    average = Holder(second.state_dict())
    load(tmp_path, {"average": average, "model": second})
    assert torch.equal(second.weight, first.weight) and torch.equal(average.value["weight"], first.weight * 2)


def test_loading_overwrites_no_tensor_that_an_object_only_refers_to(tmp_path):
    data = torch.arange(8.0)
    with checkpoint.Saver(tmp_path, {"held": Holder([data[4:6], torch.ones(2, 2), torch.ones(())])}) as saver:
        saver.save()
    with torch.inference_mode():
        best = torch.zeros(())
    held = Holder([data[:2], torch.zeros(2).expand(2, 2), best])
    load(tmp_path, {"held": held})
    assert [each.tolist() for each in held.value] == [[4, 5], [[1, 1], [1, 1]], 1]
    assert data.tolist() == list(range(8))


@pytest.mark.parametrize("is_also_held", [False, True])
def test_lazy_modules_and_parameters_of_no_module_resume(tmp_path, is_also_held):
    def build():
        model, scale = nn.LazyLinear(1), nn.Parameter(torch.ones(()))
        state = {"held": Holder(scale)} if is_also_held else {}
        return model, scale, state | {"model": model, "optimizer": torch.optim.Adam([*model.parameters(), scale])}

    (model, scale, state), (second, other, loaded) = build(), build()
    (model(torch.ones(2)) * scale).sum().backward()
    state["optimizer"].step()
    with checkpoint.Saver(tmp_path, state) as saver:
        saver.save()
    load(tmp_path, loaded)
    assert other == scale != 1 and torch.equal(second.weight, model.weight)
    assert repr(loaded["optimizer"].state_dict()) == repr(state["optimizer"].state_dict())


def test_saves_of_diverged_weights_never_displace_the_last_finite_one(tmp_path, capsys):
    model = nn.Linear(2, 1)
    with checkpoint.Saver(tmp_path, {"model": model}, save_every=1) as saver:
        for step in range(1, 7):
            model.bias.data.fill_(step if step < 3 else float("nan"))
            saver.step(step)
    assert saves(tmp_path) == [2, 5, 6]
    assert capsys.readouterr().err == "muster: warning: model.bias is not finite in the save of step 3\n"
    assert load(tmp_path, {"model": model}) == 6
    assert f"to resume from {tmp_path}/step-00000002, delete the saves after it" in capsys.readouterr().err


def test_a_change_that_comes_too_late_for_its_steps_save_gives_a_warning(tmp_path, capsys):
    held, model = Holder({"epoch": 0}), nn.Linear(2, 1)
    state = {"held": held, "model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with checkpoint.Saver(tmp_path, state, save_every=1) as saver:
        saver.step(1)
        torch.rand(1)
        saver.save()
        assert not capsys.readouterr().err
        held.value["epoch"] = 1
        saver.save()
        assert "step 1 is already saved, without the later change to held;" in capsys.readouterr().err


def test_an_optimizer_may_have_state_that_belongs_to_no_parameter(tmp_path):
    first, second = (torch.optim.SGD(nn.Linear(2, 2).parameters()) for _ in range(2))
    first.state |= {"k": torch.tensor([7]), "count": 3}
    with checkpoint.Saver(tmp_path, {"optimizer": first}) as saver:
        saver.save()
    load(tmp_path, {"optimizer": second})
    assert second.state == {"k": 7, "count": 3}


def test_state_that_is_more_precise_than_its_parameter_stays_so_unless_the_model_changes_type(tmp_path):
    def build(dtype):
        parameter = nn.Parameter(torch.ones(3, dtype=dtype))
        return parameter, torch.optim.SGD([parameter])

    parameter, optimizer = build(torch.bfloat16)
    optimizer.state[parameter]["master"] = master = torch.full((3,), 1.001)
    with checkpoint.Saver(tmp_path, {"optimizer": optimizer}) as saver:
        saver.save()
    for dtype, expected in ((torch.bfloat16, master), (torch.float64, master.double())):
        parameter, optimizer = build(dtype)
        load(tmp_path, {"optimizer": optimizer})
        torch.testing.assert_close(optimizer.state[parameter]["master"], expected, rtol=0, atol=0)


def test_saving_again_without_ever_reporting_a_step_gives_a_warning(tmp_path, capsys):
    with checkpoint.Saver(tmp_path, {"held": Holder()}) as saver:
        saver.save()
        assert not capsys.readouterr().err
        saver.save()
        assert "already has step 0; call this Saver's step() before save()" in capsys.readouterr().err


def test_a_save_that_fails_is_told_of_though_the_saver_is_not_called_again(tmp_path, capsys):
    saver = checkpoint.Saver(tmp_path, {"held": Holder()})
    saver.step(1)
    (tmp_path / "step-00000001").write_text("in the way")
    saver.save()
    saver._saves.wait_until_written()
    assert "warning: cannot save the checkpoint of step 1" in capsys.readouterr().err


def test_only_the_scratch_files_of_version_1_are_cleared_away(tmp_path):
    for name in (".step-5.0123abcd.tmp", ".notes.tmp"):
        (tmp_path / name).touch()
    save(tmp_path, 1)
    assert [each.name for each in tmp_path.glob(".*.tmp")] == [".notes.tmp"]


def test_loading_disturbs_no_job_that_is_writing(tmp_path):
    with checkpoint.Saver(tmp_path, {"held": Holder()}, save_every=1) as saver:
        saver.step(1)
        saver.save(wait=True)
        assert load(tmp_path) == 1
        saver.step(2)
    assert saves(tmp_path) == [1, 2]


def test_mistakes_are_named(tmp_path):
    def error(function):
        with pytest.raises(checkpoint.CheckpointError) as raised:
            function()
        return str(raised.value)

    model = nn.Linear(2, 3)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with checkpoint.Saver(tmp_path, state) as saver:
        saver.step(1)
        saver.save()
    assert "step(1) was called when step 1 had been reached" in error(lambda: saver.step(1))
    assert "has been closed" in error(lambda: saver.step(2))
    assert "call load() first" in error(lambda: checkpoint.Saver(tmp_path, state).step(1))
    assert "weight has the shape [3, 2] there, and [4, 2] here" in error(
        lambda: load(tmp_path, {"model": nn.Linear(2, 4)})
    )
    assert "only the checkpoint has bias" in error(lambda: load(tmp_path, {"model": nn.Linear(2, 3, bias=False)}))
    assert "holds no `ema`\n  it holds model, optimizer" in error(lambda: load(tmp_path, {"ema": model}))
    other = {"model": model, "optimizer": torch.optim.Adam([model.bias])}
    assert "its groups hold other parameters: 2 there, and 1 here" in error(lambda: load(tmp_path, other))
    assert "OrderedDict has no state_dict" in error(lambda: load(tmp_path, {"model": model.state_dict()}))
    assert "Your own values" in error(lambda: load(tmp_path, {"epoch": 0}))
    assert "use muster.data.Loader" in error(lambda: load(tmp_path, {"loader": torch.utils.data.DataLoader([0])}))
    assert "it is a single save" in error(lambda: load(tmp_path / "step-00000001", state))
    assert "save_every must be an integer of at least 1" in error(lambda: checkpoint.Saver(".", state, save_every=0))
    assert "cannot save `held`" in error(lambda: checkpoint.Saver(tmp_path / "a", {"held": Holder(lambda: 0)}).save())
    manifest = tmp_path / "step-00000001/manifest.json"
    assert "Not a directory" in error(lambda: checkpoint.Saver(manifest / "a", state, save_every=1))
    manifest.write_text(json.dumps({"version": 3}))
    assert "written by a newer version of Muster" in error(lambda: load(tmp_path, state))


@pytest.mark.parametrize(("cost", "pace"), [(0.2, 0.01), (0.2, 1.0), (0.001, 1.0)])
def test_the_automatic_interval_is_short_and_costs_under_two_percent(cost, pace):
    interval, taken = Interval(None), 0
    for step in range(1, 20_001):
        if interval.is_due(step):
            interval.record(step, cost, pace)
            taken += 1
    share = taken * cost / (20_000 * pace)
    assert share < 0.02 and (share > 0.01 or taken == 20_000)
