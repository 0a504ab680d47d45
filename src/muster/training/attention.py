"""Keep packed documents from attending to each other, at the cost of their own lengths and not of the whole row's.

Where a model lets transformers choose its attention, it is given one that treats each document separately, with no
mask. Other models get a dense mask. Some let documents attend to each other whatever they are given, and none raises an
error, so each way is tried on the model itself.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from muster.errors import UsageError
from muster.training.backend import Backend
from muster.training.distributed import World

IMPLEMENTATION = "muster_documents"
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")

Inputs = Callable[[Any, Any], dict[str, Any]]  # returns a model's arguments, from ids and positions on the CPU


class Documents:
    """The documents of a batch, row after row. Their lengths are plain numbers, so no layer waits for the device.

    This is no tuple or dataclass, because DDP and FSDP would take those apart in search of tensors.
    """

    def __init__(self, lengths: list[int], unpadded: list[int], varlen_kernel: bool = False) -> None:
        self.lengths, self.varlen_kernel = lengths, varlen_kernel
        self.unpadded = unpadded  # each document's length without its padding, which no token attends to


def by_lengths(ids: Any, positions: Any, *, varlen_kernel: bool = False) -> dict[str, Any]:
    """Pass position ids and the documents' lengths, for this module's attention."""
    starts = (positions.flatten() == 0).nonzero().flatten().tolist()
    lengths = [stop - start for start, stop in itertools.pairwise([*starts, positions.numel()])]
    return by_positions(ids, positions) | {"documents": Documents(lengths, lengths, varlen_kernel)}


def by_positions(ids: Any, positions: Any) -> dict[str, Any]:
    """Pass only position ids. Without a mask or a cache, transformers makes a dense mask from where they restart."""
    return {"input_ids": ids, "position_ids": positions}


def by_mask(ids: Any, positions: Any) -> dict[str, Any]:
    """Pass position ids and an explicit block-diagonal causal mask."""
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None, :]).tril()
    # The mask is additive, because eager attention misreads a boolean one.
    mask = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float16).min)
    return {**by_positions(ids, positions), "attention_mask": mask[:, None]}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, documents: Documents | None = None, **options: Any
) -> tuple[Any, None]:
    """Attend within each document. Tensors come as (rows, heads, tokens, width)."""
    if documents is None:  # each row is one document, padded on the right
        return sdpa_attention_forward(module, query, key, value, None, **options)[0], None
    rows, _, tokens, _ = query.shape
    flat = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    if documents.varlen_kernel and documents.unpadded == documents.lengths and not options.get("dropout"):
        return _varlen(flat, documents.lengths, options.get("scaling")).unflatten(0, (rows, tokens)), None
    results, bias = [], options.get("position_bias")
    for unpadded, *pieces in zip(documents.unpadded, *(each.split(documents.lengths) for each in flat), strict=True):
        query, key, value = (each.transpose(0, 1)[None] for each in pieces)
        if unpadded < key.shape[2]:
            key, value = key[:, :, :unpadded], value[:, :, :unpadded]
        if bias is not None:
            options["position_bias"] = bias[:, :, :unpadded, :unpadded]
        results.append(sdpa_attention_forward(module, query, key, value, None, **options)[0])
    return torch.cat(results, 1).view(rows, tokens, *results[0].shape[2:]), None


def _varlen(tensors: list[Any], lengths: list[int], scale: float | None) -> Any:
    """Attend within all documents in one call of FlashAttention, which needs a GPU."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each.to(tensors[2].dtype) for each in tensors)  # a rotary embedding may have promoted two
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    edges = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(query.device, non_blocking=True)
    return varlen_attn(query, key, value, edges, edges, max(lengths), max(lengths), scale=scale, window_size=(-1, 0))


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)


class Probe:
    """Finds a way to call a model under which a packed document gets the result that it gets alone.

    Every rank must use it alike, since it runs the sharded model. `head` is the model's last layer.
    """

    def __init__(self, model: Any, head: Any, backend: Backend, world: World) -> None:
        self._model, self._head, self._backend, self._world = model, head, backend, world
        self._text_config = model.config.get_text_config()
        self._ids = torch.randint(self._text_config.vocab_size, (2, 12), generator=torch.Generator().manual_seed(0))
        self._alone = self._hidden_states({"input_ids": self._ids[:, 7:]})

    def use_lengths(self, longest: int) -> bool:
        """Give the model this module's attention if that works for documents of up to `longest` tokens."""
        config = self._model.config
        # A window is only known from the mask.
        windows = [getattr(self._text_config, name, None) or longest for name in _WINDOW_SETTINGS]
        replaceable = config._attn_implementation == "sdpa" and self._model._supports_attention_backend
        if not replaceable or min(windows) < longest:
            return False
        config._attn_implementation = IMPLEMENTATION
        if not (works := self.works(by_lengths)):
            config._attn_implementation = "sdpa"
        return works

    def choose(self, longest: int, *, varlen_kernel: bool = False) -> Inputs:
        """Return the fastest way that works, or raise an error if none does."""
        kind = self._model.config.model_type
        if self.use_lengths(longest):
            if not varlen_kernel:
                return by_lengths

            def by_kernel(ids: Any, positions: Any) -> dict[str, Any]:
                return by_lengths(ids, positions, varlen_kernel=True)

            if self._world.on_gpu and self.works(by_kernel):
                return by_kernel
            self._world.notice(
                "--varlen_attention has no effect: it needs torch's varlen_attn, bf16 or fp16, and an A100 or newer"
            )
            return by_lengths
        for inputs in (by_positions, by_mask):
            if self.works(inputs):
                self._world.notice(f"this {kind} model needs a dense mask for these packed rows, which is slower")
                return inputs
        raise UsageError(
            f"this {kind} model lets packed documents attend to each other", hint="train it with --no-pack"
        )

    def works(self, inputs: Inputs) -> bool:
        """Return whether a way of calling the model keeps documents apart."""
        positions = torch.cat([torch.arange(7), torch.arange(5)]).repeat(2, 1)
        try:
            packed = self._hidden_states(inputs(self._ids, positions))[:, 7:]
        except (TypeError, ValueError, RuntimeError, IndexError, ImportError):
            error = float("inf")
        else:
            error = float((packed - self._alone).norm() / (self._alone[0] - self._alone[1]).norm())
        # A leak changes a trained model's result about as much as another document would. Rounding changes it less.
        is_exact = self._backend.precision == "fp32" and torch.get_float32_matmul_precision() == "highest"
        # A model that gives NaN is left for the training loop to report.
        return not any(self._world.gather(error > (1e-3 if is_exact else 0.15)))

    def _hidden_states(self, inputs: dict[str, Any]) -> Any:
        seen = []
        hook = self._head.register_forward_pre_hook(lambda _, args: seen.append(args[0].float()))
        self._backend.model.eval()
        try:
            with torch.no_grad(), self._backend.autocast(), torch.compiler.set_stance("force_eager"):
                self._backend.model(**self._world.to_device(inputs), use_cache=False)
        finally:
            hook.remove()
        self._backend.after_evaluation()
        return seen[0]
