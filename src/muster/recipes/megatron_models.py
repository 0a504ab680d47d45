"""Turn Megatron's model flags into a transformers model, and check its parallel layout.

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
from muster.recipes.megatron_flags import RUN_MEGATRON_HINT
from muster.training.distributed import World
from muster.training.parallel import Layout

_INTO_RESIDUAL = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "fc2.weight", "c_proj.weight")


def configure(args: argparse.Namespace, vocabulary: int, eod: int | None, world: World) -> Any:
    """Return the transformers config of the model that the flags describe."""
    heads, step = args.num_attention_heads, args.make_vocab_size_divisible_by
    groups = args.num_query_groups if args.group_query_attention else heads
    rotary = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    gated = bool(args.num_experts or args.swiglu or args.normalization == "RMSNorm")
    _check_sizes(args, groups, rotary=rotary, gated=gated)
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
        "pad_token_id": None,  # a pad token's embedding would never be trained
    }
    rope = {"num_key_value_heads": groups, "rope_parameters": {"rope_type": "default", "rope_theta": args.rotary_base}}
    if gated:
        return _gated_config(args, common | rope, world)
    width, bias = args.ffn_hidden_size or 4 * args.hidden_size, not args.disable_bias_linear
    dropout = 0.1 if args.hidden_dropout is None else args.hidden_dropout
    _reject_unsupported("GPT", {"--kv-channels": args.kv_channels not in (None, args.hidden_size // heads)})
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
    _reject_unsupported("GPT with learned positions", unsupported)
    return transformers.OPTConfig(
        **common, ffn_dim=width, activation_function="gelu", enable_bias=bias, dropout=dropout
    )


def _check_sizes(args: argparse.Namespace, groups: int, *, rotary: bool, gated: bool) -> None:
    heads = args.num_attention_heads
    # transformers' OPT and Llama require the hidden size to be a multiple of the heads, even with --kv-channels.
    any_head_size = args.num_experts or (rotary and not gated)
    if args.hidden_size % heads and not (args.kv_channels and any_head_size):
        raise UsageError(f"--hidden-size {args.hidden_size} is not divisible by --num-attention-heads {heads}")
    if heads % groups:
        raise UsageError(f"--num-attention-heads {heads} is not divisible by --num-query-groups {groups}")
    if (rotary or gated) and (head := args.kv_channels or args.hidden_size // heads) % 2:
        hint = "change --hidden-size, --num-attention-heads or --kv-channels"
        raise UsageError(f"rotary position embeddings need attention heads of an even size, not {head}", hint=hint)
    if args.seq_length > (args.max_position_embeddings or args.seq_length):
        raise UsageError(f"--seq-length {args.seq_length} is above --max-position-embeddings")


def _gated_config(args: argparse.Namespace, common: dict[str, Any], world: World) -> Any:
    """Return the config of a Llama, or of a Mixtral if there are experts."""
    family = "Mixtral" if args.num_experts else "Llama"
    unsupported = {
        "--normalization LayerNorm": args.normalization == "LayerNorm",
        "--position-embedding-type learned_absolute": args.position_embedding_type == "learned_absolute",
        "--hidden-dropout": bool(args.hidden_dropout),
    }
    _reject_unsupported(family, unsupported)
    implied = {
        "--swiglu": not args.swiglu,
        "--normalization RMSNorm": args.normalization is None,
        "--position-embedding-type rope": not (args.position_embedding_type or args.use_rotary_position_embeddings),
        "--hidden-dropout 0": args.hidden_dropout is None,
        "--disable-bias-linear": bool(args.num_experts) and not args.disable_bias_linear,
    }
    if left_out := [flag for flag in implied if implied[flag]]:
        world.notice(f"these flags select a {family} model, which also implies {' '.join(left_out)}")
    width = args.ffn_hidden_size or max(int(8 * args.hidden_size / 3 / 64), 1) * 64
    width = (args.num_experts and args.moe_ffn_hidden_size) or width
    head = args.kv_channels or args.hidden_size // args.num_attention_heads
    common |= {"intermediate_size": width, "rms_norm_eps": args.norm_epsilon, "head_dim": head}
    if not args.num_experts:
        bias = not args.disable_bias_linear
        return transformers.LlamaConfig(**common, attention_bias=bias, mlp_bias=bias)
    if not 1 < args.moe_router_topk <= args.num_experts:
        hint = f"with one expert for each token, Mixtral's router learns nothing; {RUN_MEGATRON_HINT}"
        raise UsageError(f"--moe-router-topk must be from 2 to --num-experts, not {args.moe_router_topk}", hint=hint)
    return transformers.MixtralConfig(
        **common, num_local_experts=args.num_experts, num_experts_per_tok=args.moe_router_topk
    )


def _reject_unsupported(family: str, flags: dict[str, bool]) -> None:
    if used := [flag for flag in flags if flags[flag]]:
        raise UsageError(
            f"transformers' {family} does not support this use of {used[0]}",
            hint=f"leave it out, or {RUN_MEGATRON_HINT}",
        )


def layout(args: argparse.Namespace, config: Any, ranks: int) -> Layout:
    """Return the parallel layout that the flags ask for, or raise an error that lists the layouts that would work."""
    tensor, expert = args.tensor_model_parallel_size, args.expert_model_parallel_size
    if (problem := _layout_problem(args, config, ranks, tensor, expert)) is None:
        return Layout("full", tensor, expert)
    sizes = range(2, ranks + 1)
    others = {
        "no tensor or expert parallelism": (1, 1),
        **{f"--tensor-model-parallel-size {size}": (size, 1) for size in sizes},
        **{f"--expert-model-parallel-size {size}": (1, size) for size in sizes},
    }
    fitting = [name for name, sizes in others.items() if _layout_problem(args, config, ranks, *sizes) is None]
    raise UsageError(
        problem,
        evidence=f"on {ranks} ranks, these would work: {'; '.join(fitting)}" if fitting else "",
        hint=f"change the parallel sizes, the batch size or the number of ranks; or {RUN_MEGATRON_HINT}",
    )


def _layout_problem(args: argparse.Namespace, config: Any, ranks: int, tensor: int, expert: int) -> str | None:
    """Return why a tensor-parallel and an expert-parallel size cannot work, or None if they can."""
    if tensor > 1 and expert > 1:
        return "this recipe cannot combine tensor parallelism with expert parallelism"
    if ranks % (tensor * expert):
        return f"the world size, {ranks}, is not divisible by the model-parallel size, {tensor * expert}"
    if (args.num_experts or 1) % expert:
        if not args.num_experts:
            return "--expert-model-parallel-size needs --num-experts"
        return f"--num-experts {args.num_experts} is not divisible by --expert-model-parallel-size {expert}"
    parts = {"attention heads": config.num_attention_heads, "query groups": getattr(config, "num_key_value_heads", 0)}
    if not args.num_experts:
        parts["feed-forward units"] = getattr(config, "intermediate_size", None) or config.ffn_dim
    for name, count in parts.items():
        if count % tensor:
            return f"the number of {name}, {count}, is not divisible by --tensor-model-parallel-size {tensor}"
    if (args.global_batch_size or 0) % (unit := args.micro_batch_size * ranks // tensor):
        below = args.global_batch_size // unit * unit
        nearest = f"{below} or {below + unit}" if below else str(unit)
        return (
            f"--global-batch-size {args.global_batch_size} is not divisible by {unit}, the micro-batch size times "
            f"the number of data-parallel ranks: use --global-batch-size {nearest}"
        )
    return None


def empty_model(config: Any) -> Any:
    """Build a model on the meta device, without memory for its weights."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def materialize(model: Any, device: Any) -> None:
    """Allocate a meta-device model's weights, and redo the weight tying and the rotary table that this loses."""
    model.to_empty(device=device)
    model.tie_weights()
    if rotary := getattr(model.model, "rotary_emb", None):
        model.model.rotary_emb = type(rotary)(model.config).to(device)


def initialize(model: Any, args: argparse.Namespace, device: Any) -> None:
    """Initialize the weights with Megatron's scheme.

    Each tensor is drawn whole, from its own seed, so the result does not depend on the parallel layout.
    """
    materialize(model, device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(0 if name.endswith("bias") else 1)
                continue
            seed = int.from_bytes(hashlib.sha256(f"{args.seed} {name}".encode()).digest()[:7], "little")
            std = args.init_method_std / (math.sqrt(2 * args.num_layers) if name.endswith(_INTO_RESIDUAL) else 1)
            whole = torch.empty(parameter.shape, device=device)
            whole.normal_(0, std, generator=torch.Generator(device).manual_seed(seed))
            if isinstance(parameter, DTensor):
                whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.copy_(whole)
