import pytest
import torch
import transformers

from muster.errors import UsageError
from muster.training import lora, losses, packing_probe, pretrained

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
WIDE = {"intermediate_size": 16, "num_key_value_heads": 2}


def tiny(kind, attention="sdpa", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("model", [("gpt2", {}), ("gemma2", WIDE | {"head_dim": 8, "final_logit_softcapping": 2.0})])
def test_the_loss_and_its_gradients_are_those_of_transformers(model, monkeypatch):
    monkeypatch.setitem(losses._ELEMENTS_AT_ONCE, "cpu", 120)
    model, ids = tiny(model[0], "eager", **model[1]), torch.randint(50, (3, 9))
    labels = ids.masked_fill(torch.rand(3, 9) < 0.4, -100)
    theirs = model(input_ids=ids, labels=labels).loss * (labels[:, 1:] != -100).sum()
    ours = losses.summed_cross_entropy(model, model.lm_head, losses.next_tokens(labels), input_ids=ids)
    assert ours.item() == pytest.approx(theirs.item())
    for one, other in zip(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)), strict=True
    ):
        assert torch.allclose(one, other, atol=1e-4)
    nothing = losses.summed_cross_entropy(model, model.lm_head, torch.full_like(ids, -100), input_ids=ids)
    assert nothing.item() == 0 and not any(
        each.any() for each in torch.autograd.grad(nothing, list(model.parameters()))
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt2", {}), ("opt", {"ffn_dim": 16}), ("llama", WIDE), ("mixtral", WIDE)]
)
def test_the_probe_finds_a_way_to_keep_packed_documents_apart(kind, settings, attention):
    model, ids = tiny(kind, attention, **settings), torch.randint(2, 50, (1, 10))
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]])
    alone = model(input_ids=ids[:, 4:]).logits
    for inputs in (packing_probe.probe(model), packing_probe.by_mask):
        assert torch.allclose(model(**inputs(ids, positions), use_cache=False).logits[:, 4:], alone, atol=1e-4)


def test_the_probe_refuses_a_model_that_leaks():
    with pytest.raises(UsageError, match="attend to each other"):
        packing_probe.probe(tiny("bloom", "eager"))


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
