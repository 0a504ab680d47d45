"""A small byte-level GPT, trained with plain PyTorch DDP. It knows nothing of Muster.

muster run -n 2 examples/byte_gpt.py
torchrun --nproc-per-node 2 examples/byte_gpt.py --data my_text.txt
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        for embedding in (self.bytes, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.bytes(tokens) + self.positions.weight[: tokens.shape[1]]))


@torch.no_grad()
def sample(model: GPT, prompt: Tensor, length: int) -> str:
    tokens = prompt[None]
    for _ in range(length):
        probabilities = F.softmax(model(tokens[:, -CONTEXT:])[:, -1] / 0.7, dim=-1)
        tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], dim=1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="any text (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=16, help="sequences per rank and step")
    parser.add_argument("--local_rank", help="given by deepspeed's launcher; LOCAL_RANK is used instead")
    args = parser.parse_args()
    try:
        text = args.data.read_bytes() if args.data else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {args.data}: {error.strerror}")
    if len(text) <= CONTEXT:
        parser.error(f"{args.data} has {len(text)} bytes, and training needs more than {CONTEXT}")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", 1))
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = GPT().to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=6e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / max(args.steps, 1)))
    )
    batches = torch.Generator().manual_seed(rank)

    for step in range(1, args.steps + 1):
        starts = torch.randint(len(data) - CONTEXT, (args.batch, 1), generator=batches)
        batch = data[starts + torch.arange(CONTEXT + 1)].to(device, torch.long)
        loss = F.cross_entropy(ddp(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step in (1, args.steps):
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:4}  loss {total.item() / dist.get_world_size():.4f}")

    if rank == 0:
        print(f"\nsample:\n{sample(model, data[:16].to(device, torch.long), 300)}")
    # If DDP is the last to hold a gloo group, torch 2.13 can deadlock as it frees it.
    del ddp
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
