"""Parallelize a model with DDP, FSDP2, tensor parallelism or expert parallelism."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from muster.errors import UsageError
from muster.training.distributed import World
from muster.training.precision import TYPES

# "replicated" is DDP, and "full" is FSDP2. "gradients" is FSDP2 without resharding after the forward pass.
# "hybrid" shards within each host, and replicates across hosts.
Sharding = Literal["replicated", "gradients", "full", "hybrid"]

# transformers has no plan for OPT, whose layers are plain enough for torch's.
_OPT_PLAN = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "fc1"), "colwise"),
    **dict.fromkeys(("self_attn.out_proj", "fc2"), "rowwise"),
}


class Layout(NamedTuple):
    """How a model is divided between the ranks."""

    sharding: Sharding = "full"
    tensor: int = 1  # the tensor-parallel size: adjacent ranks that split each layer, and get the same batch
    expert: int = 1  # the expert-parallel size: adjacent ranks that divide the experts
    offload: bool = False
    host_size: int = 1  # ranks per host, for hybrid sharding


Initialize = Callable[[Any, Any], None]  # allocates a model's parameters on a device, and gives them their values


def blocks_of(model: Any) -> list[Any]:
    """Return a model's transformer blocks, which are the units that FSDP shards."""
    kinds = set(getattr(model, "_no_split_modules", None) or ())
    return [module for module in model.modules() if type(module).__name__ in kinds]


def parallelize(model: Any, layout: Layout, world: World, precision: str, initialize: Initialize) -> Any:
    """Parallelize and initialize a model that is on the meta device, and return the module to call.

    `initialize` must give the same values on every rank. With FSDP it runs last, so that a rank holds only its shards.
    """
    if precision == "bf16":
        _keep_frozen_matrices_in_bf16(model)
    if layout.offload or (world.size > 1 and layout.sharding != "replicated"):
        _shard(model, layout, world, precision)
        initialize(model, torch.device("cpu") if layout.offload else world.device)
        for buffer in model.buffers():  # FSDP does not offload these
            buffer.data = buffer.to(world.device)
        return model
    initialize(model, world.device)
    if world.size == 1 or not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    # Buffers, such as a rotary table, never change. DDP would broadcast them before every forward pass.
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    sync_buffers = "forward_sync_buffers" if has_new_name else "broadcast_buffers"  # torch 2.13 warns of the old name
    options = {"gradient_as_bucket_view": True, "init_sync": False, sync_buffers: False}
    return DistributedDataParallel(model, [world.device] if world.on_gpu else None, **options)


def _keep_frozen_matrices_in_bf16(model: Any) -> None:
    """Halve the memory of weights that need no fp32 copy to be updated, and would be cast at each use."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.ndim > 1:
            parameter.data = parameter.data.bfloat16()


def allocate(model: Any, device: Any) -> None:
    """Give a meta-device model's parameters memory. Unlike `to_empty` alone, this keeps buffers and tied weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])


def compile_blocks(model: Any) -> None:
    """Apply `torch.compile` to each transformer block. They share their code, so it is compiled about once."""
    # With and without gradients and adapters, as in DPO, a function has more variants than the 8 that torch allows.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    for block in blocks_of(model):
        block.compile()


def _shard(model: Any, layout: Layout, world: World, precision: str) -> None:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(
        logging.ERROR
    )  # it warns that the export is slow
    blocks, kind = blocks_of(model), world.device.type
    options: dict[str, Any] = {"reshard_after_forward": layout.sharding != "gradients"}
    if precision != "fp32":
        options["mp_policy"] = MixedPrecisionPolicy(TYPES[precision], torch.float32, cast_forward_inputs=False)
    if layout.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.on_gpu)
    if layout.sharding == "hybrid":
        shape = (world.size // layout.host_size, layout.host_size)
        data = init_device_mesh(kind, shape, mesh_dim_names=("hosts", "data"))
    else:
        mesh = init_device_mesh(kind, (world.size // layout.tensor, layout.tensor), mesh_dim_names=("data", "tensor"))
        data = mesh["data"]
        if layout.tensor > 1:
            _apply_tensor_parallelism(model, blocks, mesh["tensor"])
        if layout.expert > 1:
            _apply_expert_parallelism(model, layout, world, mesh["tensor"], options)
    for block in blocks:
        fully_shard(block, mesh=data, **options)
    fully_shard(model, mesh=data, **options | {"reshard_after_forward": False})


def _apply_tensor_parallelism(model: Any, blocks: list[Any], mesh: Any) -> None:
    config = model.config
    own = {name.removeprefix("layers.*."): style for name, style in (config.base_model_tp_plan or {}).items()}
    plan, styles = own or _OPT_PLAN, {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    for block in blocks:
        parallelize_module(block, mesh, {name: styles[style]() for name, style in plan.items() if style in styles})
        if not own:
            block.self_attn.num_heads //= mesh.size()


def _apply_expert_parallelism(
    model: Any, layout: Layout, world: World, tensor_mesh: Any, options: dict[str, Any]
) -> None:
    try:
        from transformers.distributed.expert_parallel import apply_expert_parallelism
    except ImportError:
        hint = "pip install --upgrade transformers"
        raise UsageError(
            "this version of transformers cannot send tokens to experts on other ranks", hint=hint
        ) from None
    shape = (world.size // layout.expert, layout.expert)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("copies", "experts"))
    plan = {
        name.replace("*", str(layer)): style
        for layer in range(model.config.num_hidden_layers)
        for name, style in model.ep_plan.items()
    }
    apply_expert_parallelism(model, mesh["experts"], tensor_mesh, plan)
    for block in blocks_of(model):
        fully_shard(block.mlp.experts, mesh=mesh["copies"], **options)


def local(tensor: Any) -> Any:
    """Return this rank's shard of a tensor, which is all of a tensor that is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_slices(tensor: Any) -> tuple[slice, ...]:
    """Return the index of this rank's shard within all of a tensor."""
    if not isinstance(tensor, DTensor):
        return ()
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def full_tensor(tensor: Any) -> Any:
    """Gather all of a possibly sharded tensor on every rank."""
    if not isinstance(tensor, DTensor):
        return tensor
    if (kind := tensor.device_mesh.device_type) != "cpu":
        return tensor.to(kind).full_tensor()
    # `full_tensor` is a coalesced all-gather. As one ends, gloo's two threads can both free the record of its name,
    # which corrupts the heap (torch 2.13). So each rank puts its piece among zeros, and the bits are merged.
    merged, piece = torch.zeros(tensor.shape, dtype=tensor.dtype), tensor.to_local()
    if piece.numel():
        merged[own_slices(tensor)] = piece
    bits = merged.view(torch.int32 if merged.itemsize == 4 else torch.uint8)
    torch.distributed.all_reduce(bits, torch.distributed.ReduceOp.BOR)
    return merged


def shard_count(tensor: Any) -> int:
    """Count the distinct shards of a tensor."""
    count = 1
    for dimension, placement in enumerate(getattr(tensor, "placements", ())):
        count *= 1 if placement.is_replicate() else tensor.device_mesh.size(dimension)
    return count


def holds_experts(tensor: Any) -> bool:
    """Return whether a tensor is divided by expert parallelism."""
    return isinstance(tensor, DTensor) and "experts" in (tensor.device_mesh.mesh_dim_names or ())


def no_gradient_sync(wrapped: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context that skips DDP's all-reduce, for every backward pass of a step but the last.

    FSDP still reduces after each pass, since it would otherwise have to hold unsharded gradients.
    """
    return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else contextlib.nullcontext()
