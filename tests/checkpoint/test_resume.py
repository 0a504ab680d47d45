"""Saves on several ranks: resuming on the same layout, and on another."""

import pytest

from tests.checkpoint.conftest import saves

pytestmark = pytest.mark.integration

KINDS = ("ddp", "fsdp", "hsdp", "plain", "divided", "zero")


def test_resuming_is_bit_for_bit_and_reshards(train, ws):
    cases = [
        {"directory": f"{kind}-{name}", "kind": kind, "steps": steps, "save_every": 1, "snapshot_every": 0}
        for kind in KINDS
        for name, steps in (("whole", 8), ("broken", 1), ("broken", 4), ("broken", 8))
    ]
    *results, miscounted = train("muster run -n 3", *cases, {"directory": "other", "kind": "miscounted"}).results
    assert "the ranks have reported different steps, from 1 to 3" in miscounted["error"]
    digests = {}
    for index, kind in enumerate(KINDS):
        whole, _, _, resumed = results[4 * index : 4 * index + 4]
        assert (resumed["first"], resumed["digest"]) == (4, whole["digest"]), kind
        assert saves(ws.path / f"{kind}-whole") == [7, 8]
        digests[kind] = whole["digest"]
    sizes = {kind: sum(each.stat().st_size for each in ws.path.glob(f"{kind}-whole/*8/*.distcp")) for kind in KINDS}
    assert sizes["ddp"] < sizes["plain"]

    changes = [("ddp", "fsdp"), ("fsdp", "ddp"), ("fsdp", "fsdp"), ("hsdp", "plain"), ("plain", "plain")]
    cases = ({"directory": f"{a}-whole", "kind": b} for a, b in [*changes, ("zero", "zero")])
    job = train("torchrun --standalone --nproc-per-node 2", *cases)
    assert "cannot be resharded\n  hint: resume on 3 ranks" in job.results.pop()["error"]
    assert job.results[:-1] == [{"first": 8, "last": 8, "digest": digests[saved]} for saved, _ in changes[:-1]]
    # Nothing kept the plain modules equal, so each rank trained its own.
    assert "cannot reshard model.last.weight: each rank had its own values" in job.results[-1]["error"]
    assert "Each rank had its own model.norm.running_mean" in job.said

    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    from tests.checkpoint.training import Net

    state = {"model": Net(37).state_dict()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=ws.path / "fsdp-whole/step-00000008")
    dcp_to_torch_save(ws.path / "fsdp-whole/step-00000008", ws.path / "all.pt")
    converted = torch.load(ws.path / "all.pt")["model"]
    assert all(torch.equal(tensor, converted[name]) for name, tensor in state["model"].items())
    assert state["model"]["norm.num_batches_tracked"] == 8
