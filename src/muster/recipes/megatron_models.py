"""From Megatron's description of a model to one of transformers', and the layouts that it can be spread in.

| Megatron's flags                           | transformers' model |
| learned positions, LayerNorm, GELU         | OPT, which is GPT with its attention in separate layers |
| rotary positions, LayerNorm, GELU          | Starcoder2 |
| rotary positions, RMSNorm, --swiglu        | Llama |
| the same, with --num-experts and no biases | Mixtral |
"""

import argparse
import hashlib
import math
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor, distribute_tensor

from muster.errors import UsageError
from muster.recipes.megatron_flags import MEGATRON_ITSELF
from muster.training.distributed import World
from muster.training.parallel import Layout

_INTO_RESIDUAL = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "fc2.weight", "c_proj.weight")


def configure(args: argparse.Namespace, vocabulary: int, eod: int | None, world: World) -> Any:
    heads, step = args.num_attention_heads, args.make_vocab_size_divisible_by
    groups = args.num_query_groups if args.group_query_attention else heads
    rotary = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    gated = bool(args.num_experts or args.swiglu or args.normalization == "RMSNorm")
    any_head_size = args.num_experts or (rotary and not gated)  # transformers' OPT and Llama insist on the multiple
    if args.hidden_size % heads and not (args.kv_channels and any_head_size):
        raise UsageError(f"--hidden-size {args.hidden_size} is no multiple of --num-attention-heads {heads}")
    if heads % groups:
        raise UsageError(f"--num-attention-heads {heads} is no multiple of --num-query-groups {groups}")
    if (rotary or gated) and (head := args.kv_channels or args.hidden_size // heads) % 2:
        hint = "change --hidden-size, --num-attention-heads or --kv-channels"
        raise UsageError(f"rotary positions need heads of an even size, not {head}", hint=hint)
    if args.seq_length > (args.max_position_embeddings or args.seq_length):
        raise UsageError(f"--seq-length {args.seq_length} is above --max-position-embeddings")
    common = {
        "vocab_size": math.ceil(vocabulary / step) * step,
        "hidden_size": args.hidden_size,
        "num_hidden_layers": args.num_layers,
        "num_attention_heads": heads,
        "max_position_embeddings": args.max_position_embeddings or args.seq_length,
        "attention_dropout": args.attention_dropout,
        "tie_word_embeddings": not args.untie_embeddings_and_output_weights,
        "bos_token_id": eod,
        "eos_token_id": eod,
        "pad_token_id": None,  # or its embedding would never be trained
    }
    rope = {"num_key_value_heads": groups, "rope_parameters": {"rope_type": "default", "rope_theta": args.rotary_base}}
    if gated:
        return _gated(args, common | rope, world)
    width, bias = args.ffn_hidden_size or 4 * args.hidden_size, not args.disable_bias_linear
    dropout = 0.1 if args.hidden_dropout is None else args.hidden_dropout
    _refuse("GPT", {"--kv-channels": args.kv_channels not in (None, args.hidden_size // heads)})
    if rotary:
        dropouts = {"residual_dropout": dropout, "embedding_dropout": dropout}
        return transformers.Starcoder2Config(
            **common,
            **rope,
            **dropouts,
            intermediate_size=width,
            hidden_act="gelu",
            use_bias=bias,
            norm_epsilon=args.norm_epsilon,
        )
    unsupported = {
        "--group-query-attention": groups != heads,
        "--norm-epsilon": args.norm_epsilon != 1e-5,
        "--no-position-embedding": args.no_position_embedding,
    }
    _refuse("GPT with learned positions", unsupported)
    return transformers.OPTConfig(
        **common, ffn_dim=width, activation_function="gelu", enable_bias=bias, dropout=dropout
    )


def _gated(args: argparse.Namespace, common: dict[str, Any], world: World) -> Any:
    family = "Mixtral" if args.num_experts else "Llama"
    unsupported = {
        "--normalization LayerNorm": args.normalization == "LayerNorm",
        "--position-embedding-type learned_absolute": args.position_embedding_type == "learned_absolute",
        "--hidden-dropout": bool(args.hidden_dropout),
    }
    _refuse(family, unsupported)
    implied = {
        "--swiglu": not args.swiglu,
        "--normalization RMSNorm": args.normalization is None,
        "--position-embedding-type rope": not (args.position_embedding_type or args.use_rotary_position_embeddings),
        "--hidden-dropout 0": args.hidden_dropout is None,
        "--disable-bias-linear": bool(args.num_experts) and not args.disable_bias_linear,
    }
    if any(implied.values()):
        world.notice(f"this is {family}'s shape, so it also has {' '.join(flag for flag in implied if implied[flag])}")
    width = args.ffn_hidden_size or max(int(8 * args.hidden_size / 3 / 64), 1) * 64
    width = (args.num_experts and args.moe_ffn_hidden_size) or width
    head = args.kv_channels or args.hidden_size // args.num_attention_heads
    common |= {"intermediate_size": width, "rms_norm_eps": args.norm_epsilon, "head_dim": head}
    if not args.num_experts:
        bias = not args.disable_bias_linear
        return transformers.LlamaConfig(**common, attention_bias=bias, mlp_bias=bias)
    if not 1 < args.moe_router_topk <= args.num_experts:
        hint = f"with one expert for each token, Mixtral's router learns nothing; {MEGATRON_ITSELF}"
        raise UsageError(f"--moe-router-topk must be from 2 to --num-experts, not {args.moe_router_topk}", hint=hint)
    return transformers.MixtralConfig(
        **common, num_local_experts=args.num_experts, num_experts_per_tok=args.moe_router_topk
    )


def _refuse(family: str, flags: dict[str, bool]) -> None:
    if used := [flag for flag in flags if flags[flag]]:
        raise UsageError(
            f"transformers has no {family} with {used[0]} as given", hint=f"leave it out, or {MEGATRON_ITSELF}"
        )


def layout(args: argparse.Namespace, config: Any, ranks: int) -> Layout:
    tensor, expert = args.tensor_model_parallel_size, args.expert_model_parallel_size
    if (obstacle := _obstacle(args, config, ranks, tensor, expert)) is None:
        return Layout("full", tensor, expert)
    sizes = range(2, ranks + 1)
    others = {
        "neither flag": (1, 1),
        **{f"--tensor-model-parallel-size {size}": (size, 1) for size in sizes},
        **{f"--expert-model-parallel-size {size}": (1, size) for size in sizes},
    }
    fitting = [name for name, sizes in others.items() if _obstacle(args, config, ranks, *sizes) is None]
    raise UsageError(
        f"this layout is impossible: {obstacle}",
        evidence=f"on {ranks} ranks, these fit: {'; '.join(fitting)}" if fitting else f"no layout fits {ranks} ranks",
        hint=f"choose one that fits, or change the batch or the ranks; or {MEGATRON_ITSELF}",
    )


def _obstacle(args: argparse.Namespace, config: Any, ranks: int, tensor: int, expert: int) -> str | None:
    if tensor > 1 and expert > 1:
        return "tensor and expert parallelism cannot be combined here"
    if ranks % (tensor * expert):
        return f"{ranks} ranks cannot form groups of {tensor * expert}"
    if (args.num_experts or 1) % expert:
        return f"{args.num_experts or 'no'} experts cannot be shared by {expert} ranks"
    parts = {"attention heads": config.num_attention_heads, "query groups": getattr(config, "num_key_value_heads", 0)}
    if not args.num_experts:
        parts["feed-forward units"] = getattr(config, "intermediate_size", None) or config.ffn_dim
    for name, count in parts.items():
        if count % tensor:
            return f"{count} {name} cannot be shared by {tensor} ranks"
    if (args.global_batch_size or 0) % (unit := args.micro_batch_size * ranks // tensor):
        below = args.global_batch_size // unit * unit
        nearest = f"{below} or {below + unit}" if below else str(unit)
        return (
            f"--global-batch-size {args.global_batch_size} is no multiple of {unit}, the micro-batch size times the "
            f"number of data-parallel ranks: use --global-batch-size {nearest}"
        )
    return None


def empty_model(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def materialise(model: Any, device: Any) -> None:
    """Gives memory to a model on the meta device, which undoes the tying of weights, and empties the rotary table."""
    model.to_empty(device=device)
    model.tie_weights()
    if rotary := getattr(model.model, "rotary_emb", None):
        model.model.rotary_emb = type(rotary)(model.config).to(device)


def initialise(model: Any, args: argparse.Namespace, device: Any) -> None:
    """Megatron's scheme. Each tensor is drawn whole from a seed of its own, so the layout does not change it."""
    materialise(model, device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(0 if name.endswith("bias") else 1)
                continue
            seed = int.from_bytes(hashlib.sha256(f"{args.seed} {name}".encode()).digest()[:7], "little")
            spread = args.init_method_std / (math.sqrt(2 * args.num_layers) if name.endswith(_INTO_RESIDUAL) else 1)
            whole = torch.empty(parameter.shape, device=device)
            whole.normal_(0, spread, generator=torch.Generator(device).manual_seed(seed))
            if isinstance(parameter, DTensor):
                whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.copy_(whole)
