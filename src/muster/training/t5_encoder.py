"""Run T5's encoder on a batch's texts joined into one row, so that it spends nothing on padding.

The encoder does most of the work of summarizing, and a quarter or more of a batch's tokens are often padding.
"""

from typing import Any

from muster.training import attention
from muster.training.distributed import World


class UnpaddedEncoder:
    """Hooks that remove the padding from an encoder's input, and put it back into its output for the decoder."""

    def __init__(self, encoder: Any, world: World) -> None:
        self._world = world
        self._documents = attention.Documents([], [])
        self._places: Any = None
        self._shape = (0, 0)
        encoder.config._attn_implementation = attention.IMPLEMENTATION
        encoder.register_forward_pre_hook(self._join, with_kwargs=True)
        encoder.register_forward_hook(self._separate)
        # The bias depends only on distances, so that of the longest text serves every text.
        first = encoder.block[0].layer[0].SelfAttention
        compute_bias = first.compute_bias
        first.compute_bias = lambda *_, **options: compute_bias(self._shape[1], self._shape[1], **options)

    @staticmethod
    def suits(model: Any) -> bool:
        """Return whether a model is a T5 whose attention can be replaced, which older transformers do not allow."""
        return model.config.model_type in ("t5", "mt5") and model.config._attn_implementation == "sdpa"

    def expect(self, mask: Any) -> None:
        """Prepare for a forward pass with this attention mask, which is on the CPU."""
        lengths = mask.sum(1).tolist()
        self._documents, self._shape = attention.Documents(lengths, lengths), mask.shape
        self._places = mask.flatten().nonzero().flatten().to(self._world.device, non_blocking=True)

    def _join(self, _: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        ids = options["input_ids"].flatten()[self._places][None]
        return args, options | {"input_ids": ids, "attention_mask": None, "documents": self._documents}

    def _separate(self, _: Any, __: Any, result: Any) -> None:
        joined, (rows, tokens) = result.last_hidden_state[0], self._shape
        padded = joined.new_zeros(rows * tokens, joined.shape[1]).index_copy(0, self._places, joined)
        result.last_hidden_state = padded.view(rows, tokens, -1)
