"""A model that is built on the meta device, filled and exported is the one that transformers loads."""

import hashlib
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from muster.errors import UsageError
from muster.training import export, pretrained
from muster.training.distributed import World
from tests.training.test_models import WIDE, tiny

pytestmark = pytest.mark.integration


def load(folder, kind=AutoModelForCausalLM):
    source = pretrained.Pretrained(kind, str(folder), pretrained.load_config(str(folder), None), seed=0)
    assert all(parameter.is_meta for parameter in source.model.parameters())
    source.fill(source.model, "cpu")
    return source


def assert_same(one, other):
    ours, theirs = ({**dict(each.named_parameters()), **dict(each.named_buffers())} for each in (one, other))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def stored(folder):
    return {
        name: each for path in folder.glob("*.safetensors") for name, each in safetensors.torch.load_file(path).items()
    }


def released_digest(model):
    """Checkpoints of version 1 know their model by this."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        flat = parameter.detach().flatten()
        digest.update(f"{name} {tuple(parameter.shape)}".encode())
        digest.update(flat[:: len(flat) // 64 + 1].float().numpy().tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("gpt_neox", {}), ("gemma2", WIDE), ("mixtral", WIDE | {"num_local_experts": 12})],
)
def test_files_in_bf16_come_back_as_they_were(kind, settings, tmp_path, monkeypatch, capsys):
    tiny(kind, "eager", **settings).bfloat16().save_pretrained(tmp_path / "in", max_shard_size=4000)
    source = load(tmp_path / "in")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
    assert_same(source.model, theirs)
    assert source.identity["weights"] == released_digest(theirs)
    assert "each rank loads all" not in capsys.readouterr().err

    monkeypatch.setattr(export, "_SINGLE_FILE_BYTES", 1000)
    backend = SimpleNamespace(full_weight=lambda name: source.model.get_parameter(name).detach())
    export.save(source.model, backend, source, source.dtype, tmp_path / "out", World(), lambda _: None)
    before, after = stored(tmp_path / "in"), stored(tmp_path / "out")
    assert before.keys() == after.keys() and len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert all(after[name].dtype == torch.bfloat16 and torch.equal(before[name], after[name]) for name in before)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32), theirs)


def test_weights_of_the_base_model_alone_and_a_head_that_is_not_tied_after_all(tmp_path):
    tiny("gpt2").transformer.save_pretrained(tmp_path / "bare")
    assert_same(load(tmp_path / "bare").model, AutoModelForCausalLM.from_pretrained(tmp_path / "bare"))

    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1))
    t5.save_pretrained(tmp_path / "flan")
    weights = stored(tmp_path / "flan") | {"lm_head.weight": torch.randn(9, 8)}
    safetensors.torch.save_file(weights, tmp_path / "flan" / "other", {"format": "pt"})
    (tmp_path / "flan" / "other").replace(tmp_path / "flan" / "model.safetensors")
    model = load(tmp_path / "flan", AutoModelForSeq2SeqLM).model
    assert_same(model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "flan"))
    assert torch.equal(model.lm_head.weight, weights["lm_head.weight"])


def test_a_pickled_model_is_loaded_whole_with_a_notice(tmp_path, capsys):
    model = tiny("opt", ffn_dim=16)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(load(tmp_path).model, model)
    assert "each rank loads all" in capsys.readouterr().err


def test_weights_of_another_config_are_refused(tmp_path):
    tiny("opt", ffn_dim=16).save_pretrained(tmp_path)
    tiny("opt", ffn_dim=8).config.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="do not fit its config") as refusal:
        load(tmp_path)
    assert "fc1.weight has the shape [16, 16], and should have [8, 16]" in refusal.value.evidence
