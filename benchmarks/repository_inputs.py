"""Write a tiny model and tiny data for one of the repositories in repository_table.py, with no network.

    python repository_inputs.py FUNCTION

benchmarks/repositories.py runs this with the repository's own Python, in the folder where its command runs. Each
function imports only the libraries that its repositories need anyway.
"""

import json
import pickle
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

TINY = Path("tiny")
WORDS = ("one", "two", "three", "red", "green", "blue", "cat", "dog", "runs", "sits", "near", "far")
END_OF_TEXT = "<|endoftext|>"
IMAGE_SIZE = 64


def sentence() -> str:
    return " ".join(random.choices(WORDS, k=random.randint(3, 8)))


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_json_lines(path: Path, rows: list[dict[str, str]]) -> None:
    write_text(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def write_image(path: Path) -> None:
    from PIL import Image

    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (IMAGE_SIZE, IMAGE_SIZE), random.randbytes(3 * IMAGE_SIZE**2)).save(path)


def write_byte_vocabulary(folder: Path, tokenizer_class: str, *, word_end: str = "") -> int:
    """Write the files of a byte-level BPE tokenizer with no merges, and return the size of its vocabulary."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = sorted(ByteLevel.alphabet())
    if word_end:
        tokens += [token + word_end for token in tokens]
    tokens += ["<|startoftext|>", END_OF_TEXT]
    settings = {"tokenizer_class": tokenizer_class, "model_max_length": 512, "pad_token": END_OF_TEXT}
    write_text(folder / "vocab.json", json.dumps({token: number for number, token in enumerate(tokens)}))
    write_text(folder / "merges.txt", "#version: 0.2\n")
    write_text(folder / "tokenizer_config.json", json.dumps(settings))
    return len(tokens)


def write_instructions() -> None:
    rows = [{"instruction": sentence(), "input": "", "output": sentence()} for _ in range(64)]
    write_text(TINY / "instructions.json", json.dumps(rows))


def token_files() -> None:
    import numpy as np

    for split in ("train", "val"):
        np.array(random.choices(range(64), k=4096), np.uint16).tofile(TINY / f"{split}.bin")
    (TINY / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))


def language_model() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    size = write_byte_vocabulary(TINY / "model", "GPT2Tokenizer")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=size, bos_token_id=size - 2, eos_token_id=size - 1, **shape)
    LlamaForCausalLM(config).save_pretrained(TINY / "model")
    write_instructions()
    write_text(TINY / "dataset_info.json", json.dumps({"tiny": {"file_name": "instructions.json"}}))
    write_json_lines(TINY / "texts/train.jsonl", [{"text": sentence()} for _ in range(128)])


def deepspeed_chat() -> None:
    language_model()
    for split, count in (("train", 64), ("eval", 16)):
        rows = [{"prompt": sentence(), "chosen": sentence(), "rejected": sentence()} for _ in range(count)]
        write_json_lines(Path(f"../../data/{split}.json"), rows)  # where `--data_path local/jsonfile` looks


def litgpt() -> None:
    import torch
    from litgpt import GPT, Config
    from litgpt.utils import save_config
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = TINY / "model"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    write_text(folder / "tokenizer_config.json", json.dumps(settings))
    vocabulary = {word: number for number, word in enumerate([END_OF_TEXT, "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    config = Config(name="tiny", block_size=128, vocab_size=16, padding_multiple=16, n_layer=2, n_head=2, n_embd=32)
    save_config(config, folder)
    torch.save(GPT(config).state_dict(), folder / "lit_model.pth")
    write_instructions()


def nanochat() -> None:
    import pyarrow
    import pyarrow.parquet

    (TINY / "base_data_climbmix").mkdir()
    for shard in range(2):
        table = pyarrow.table({"text": [sentence() for _ in range(512)]})
        pyarrow.parquet.write_table(table, TINY / f"base_data_climbmix/shard_{shard:05}.parquet", row_group_size=128)
    subprocess.run([sys.executable, "-m", "scripts.tok_train", "--vocab-size=288"], check=True)


def diffusion_model() -> None:
    import torch
    from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    size = write_byte_vocabulary(TINY / "tokenizer", "CLIPTokenizer", word_end="</w>")
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = CLIPTextConfig(vocab_size=size, bos_token_id=size - 2, eos_token_id=size - 1, **shape)
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    StableDiffusionPipeline(
        vae=AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer.from_pretrained(TINY / "tokenizer", model_max_length=16),
        unet=unet,
        scheduler=DDPMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(TINY / "model")
    rows = [{"file_name": f"{number}.png", "text": sentence()} for number in range(16)]
    write_json_lines(TINY / "images/metadata.jsonl", rows)
    for row in rows:
        write_image(TINY / "images" / row["file_name"])


def classified_images() -> None:
    for split, count in (("train", 16), ("validation", 4)):
        for number in range(count):
            write_image(TINY / f"{split}/class{number % 2}/{number}.png")


def boxed_images() -> None:
    for number in range(16):
        write_image(TINY / f"images/{number}.png")
        write_text(TINY / f"labels/{number}.txt", f"{number % 2} 0.5 0.5 0.4 0.4\n")
    description = {"path": str(TINY.resolve()), "train": "images", "val": "images", "names": ["cat", "dog"]}
    write_text(TINY / "boxes.yaml", json.dumps(description))
    (TINY / "Arial.ttf").touch()  # YOLOv5 downloads this font unless it exists, and uses it only for plots


def coco() -> None:
    from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    for number in range(8):
        write_image(TINY / f"coco/train2017/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        boxes.append({"id": number, "image_id": number, "category_id": 1, "bbox": [8, 8, 40, 40], "iscrowd": 0})
    categories = [category for category in COCO_CATEGORIES if category["isthing"]]
    annotations = {"images": images, "annotations": boxes, "categories": categories}
    write_text(TINY / "coco/annotations/instances_train2017.json", json.dumps(annotations))


if __name__ == "__main__":
    random.seed(0)
    TINY.mkdir()
    globals()[sys.argv[1]]()
