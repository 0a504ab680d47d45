import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from muster import data
from tests.recipes import plain
from tests.recipes.plain import SUMMARIZE

pytestmark = pytest.mark.integration

load = AutoModelForSeq2SeqLM.from_pretrained


def test_each_strategy_trains_as_a_plain_loop_does_with_padding_out_of_the_loss(lab):
    flags = SUMMARIZE + "--dropout 0 --weight_decay 0 --max_target_length 8 --batch-size 3 "
    results = lab.run(
        2,
        full=flags + "--fsdp_activation_checkpointing",
        hybrid=flags + "--sharding_strategy hybrid_shard --rouge_samples 0",
        half=flags + "--use_fp16 --sharding_strategy NO_SHARD --no-run_validation",
        named=flags.replace("--max_steps 4", "--epochs 2 --gamma 0.5")
        + "--batch-size 30 --source_column text --target_column title "
        + "--validation_path wikihowAll.csv --rouge_samples 0",
    )

    train, valid, _ = data.pair_datasets("wikihowAll.csv", AutoTokenizer.from_pretrained("t5"), split="90,10")
    model = load("t5")
    before = model(**valid.collate(list(valid))).loss.item()
    losses, norms = plain.train(model, data.Loader(train, 6, 1), [0.002] * 4, decay=0, betas=(0.9, 0.999), clip=1e9)
    for name in ("full", "hybrid", "half"):
        assert lab.metrics(name) == pytest.approx(losses, abs=1e-5), name
        assert lab.metrics(name, "grad_norm") == pytest.approx(norms, rel=1e-4), name
        assert plain.same_logits(load(name), model, decoder_input_ids=torch.tensor([[0, 5, 6]])), name
    assert lab.metrics("full", file="eval")[0] == pytest.approx(before, abs=1e-5)
    assert lab.metrics("full", "split", "eval") == ["valid", "valid", "summaries", "summaries"]
    assert all(word in results.full.said for word in ("rougeL", "reference", "before", "after", "peak memory"))
    assert "computing in fp32" in results.half.said
    assert "--split has no effect, since --validation_path" in results.named.said
    assert lab.metrics("named", "lr") == [0.002, 0.002, 0.001, 0.001]
