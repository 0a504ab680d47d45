"""The recipes' commands for tiny models, and a single-process loop that shares no code with theirs."""

import torch

SFT = """sft --model_name_or_path opt --data_path chats --data_split 1,0,0 --max_seq_len 32 --learning_rate 1e-2
    --max_steps 4 --save_interval 2 """
PAIRS = (
    "--model_name_or_path opt --data_path pairs --data_split 0,1,0 --max_seq_len 32 --max_steps 4 --save_interval 2 "
)
SUMMARIZE = "summarize --model_name t5 --data_path wikihowAll.csv --split 90,10 --max_steps 4 --save_interval 2 "
PRETRAIN = """pretrain --data-path 30 a_text_document 70 b_text_document --split 90,10,0 --num-layers 2 --hidden-size 16
    --num-attention-heads 4 --seq-length 16 --micro-batch-size 2 --global-batch-size 8 --train-iters 4 --lr 1e-2
    --eval-iters 1 --save-interval 2 --clip-grad 0.3 """


def train(model, batches, rates, *, decay, betas, clip):
    """Gives each step's loss, and the norm of its gradients."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, betas=betas), [], []
    for rate, batch in zip(rates, batches, strict=False):
        loss = model.eval()(**batch).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def same_logits(one, other, **inputs):
    inputs = {"input_ids": torch.arange(3, 19)[None], **inputs}
    return torch.allclose(one.eval()(**inputs).logits, other.eval()(**inputs).logits, atol=2e-4)
