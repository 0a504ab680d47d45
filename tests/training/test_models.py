import contextlib
from types import SimpleNamespace

import pytest
import torch
import transformers

from muster.errors import UsageError
from muster.training import attention, flops, lora, losses, memory, parallel, pretrained
from muster.training.distributed import World

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
WIDE = {"intermediate_size": 16, "num_key_value_heads": 2}


def tiny(kind, implementation="sdpa", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("model", [("gpt2", {}), ("gemma2", WIDE | {"head_dim": 8, "final_logit_softcapping": 2.0})])
def test_the_loss_and_its_gradients_are_those_of_transformers(model, monkeypatch):
    monkeypatch.setitem(losses._ELEMENTS_AT_ONCE, "cpu", 120)
    model, ids = tiny(model[0], "eager", **model[1]), torch.randint(50, (3, 9))
    labels = ids.masked_fill(torch.rand(3, 9) < 0.4, -100)
    theirs = model(input_ids=ids, labels=labels).loss * (labels[:, 1:] != -100).sum()
    ours = losses.cross_entropy(model, model.lm_head, losses.next_tokens(labels), World(), input_ids=ids).sum()
    assert ours.item() == pytest.approx(theirs.item())
    for one, other in zip(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)), strict=True
    ):
        assert torch.allclose(one, other, atol=1e-4)
    nothing = losses.cross_entropy(model, model.lm_head, torch.full_like(ids, -100), World(), input_ids=ids).sum()
    assert nothing.item() == 0 and not any(
        each.any() for each in torch.autograd.grad(nothing, list(model.parameters()))
    )


def probe(model, precision="fp32"):
    backend = SimpleNamespace(model=model, precision=precision, after_evaluation=lambda: None)
    backend.autocast = contextlib.nullcontext if precision == "fp32" else lambda: torch.autocast("cpu", torch.bfloat16)
    return attention.Probe(model, model.get_output_embeddings(), backend, World())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("opt", {"ffn_dim": 16}),
        ("llama", WIDE | {"num_key_value_heads": 1}),
        ("mixtral", WIDE),
        ("mistral", WIDE | {"sliding_window": 5}),
    ],
)
def test_packed_documents_get_the_logits_and_gradients_that_they_get_alone(kind, settings, implementation):
    model, ids = tiny(kind, implementation, **settings), torch.randint(2, 50, (2, 10))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]])
    alone = torch.cat([model(input_ids=each[None]).logits[0] for each in ids.flatten().split([3, 7, 8, 2])])
    inputs = probe(model).choose(10)
    assert (inputs is attention.by_lengths) == (implementation == "sdpa" and kind != "mistral")
    packed = model(**inputs(ids, positions), use_cache=False).logits.flatten(0, 1)
    assert torch.allclose(packed, alone, atol=1e-4)
    embedding = model.get_input_embeddings().weight
    assert torch.allclose(*(torch.autograd.grad(each.sin().sum(), embedding)[0] for each in (packed, alone)), atol=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_probe_tells_a_leak_from_rounding(precision):
    assert probe(tiny("llama", **WIDE), precision).choose(10) is attention.by_lengths
    with pytest.raises(UsageError, match="attend to each other"):
        probe(tiny("bloom", "eager"), precision).choose(10)


def llama_of_7b():
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig())


def test_a_model_that_cannot_fit_is_refused_with_the_flags_that_would_make_it(monkeypatch):
    model, setup = llama_of_7b(), memory.Setup("replicated", 8, "bf16", tokens=2048)
    remedies = {"--shard": {"sharding": "full"}, "--recompute": {"recompute": True}, "--lora": {"only_lora": True}}
    assert memory.estimate(model, setup).state == 16 * 6_738_415_616
    assert memory.estimate(model, setup._replace(only_lora=True)).state == 2 * 6_738_415_616
    assert memory.advice(model, setup, remedies, 20 * 10**9) == (
        "it should fit with --shard --recompute; or with --shard --lora"
    )
    assert (
        memory.advice(model, setup._replace(sharding="full"), {}, 16 * 10**9)
        == "it should fit on 32 ranks of this size"
    )
    monkeypatch.setattr(memory, "_capacity", lambda _: 80 * 10**9)
    with pytest.raises(UsageError, match="does not fit") as refusal:
        memory.check(model, setup, remedies, World())
    assert refusal.value.hint == "it should fit with --shard; or with --lora"


def test_activations_alone_never_refuse_a_job(monkeypatch, capsys):
    monkeypatch.setattr(memory, "_capacity", lambda _: 80 * 10**9)
    memory.check(llama_of_7b(), memory.Setup("full", 8, "bf16", 32768), {"--recompute": {"recompute": True}}, World())
    assert "may run out of memory" in (said := capsys.readouterr().err) and "with --recompute" in said


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_operations_are_those_that_torch_counts_outside_attention(kind):
    from torch.utils.flop_counter import FlopCounterMode

    model = tiny(kind, **WIDE)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(50, (1, 8))).logits.sum().backward()
    assert flops.per_token(model) * 8 == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_a_gpu_is_known_by_its_whole_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40", "NVIDIA RTX A1000"]
    assert [flops.peak(name, "bf16") for name in names] == [989e12, 756e12, 312e12, None, None]


def test_lora_adapts_gpt2s_transposed_layers_and_says_what_they_are_called():
    with pytest.raises(UsageError) as refusal:
        lora.adapt(tiny("gpt2"), "decoder.layers.", 2, 1, only_adapters=True)
    assert "transformer.h." in refusal.value.hint and "c_attn" in refusal.value.evidence
    adapted = lora.adapt(tiny("gpt2"), "transformer.h.", 2, 1, only_adapters=True)
    trained = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    assert len(trained) == 2 * 4 * 2 and all("lora_" in name for name in trained)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_activations_are_recomputed_with_no_warning():
    model, passes = tiny("llama", **WIDE).train(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    pretrained.recompute_activations(model)
    model(torch.tensor([[1, 2, 3]]), use_cache=False).logits.sum().backward()
    assert len(passes) == 2


def test_a_model_that_must_be_loaded_whole_is_refused_first_if_it_cannot_fit(tmp_path, monkeypatch):
    model = tiny("llama", **WIDE).bfloat16()
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    def load_with_room_for(bytes_per_weight):
        monkeypatch.setattr(memory, "share_of_host", lambda: bytes_per_weight * model.num_parameters())
        config = pretrained.load_config(str(tmp_path), None)
        return pretrained.Pretrained(transformers.AutoModelForCausalLM, str(tmp_path), config, seed=0)

    with pytest.raises(UsageError, match="would have to load all of"):
        load_with_room_for(3)
    assert load_with_room_for(4).dtype == torch.float32


@pytest.mark.slow
def test_compiled_blocks_may_have_more_variants_than_torch_allows():
    model, ids = tiny("llama", **WIDE), torch.randint(50, (1, 4))
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        parallel.compile_blocks(model)
        with torch.compiler.set_stance(force_backend="eager"):
            with torch.no_grad():
                expected = model(ids, use_cache=False).logits
            assert torch.allclose(model(ids, use_cache=False).logits, expected, atol=1e-5)
