"""The corpus on disk: Megatron's `.bin` and `.idx` pair, with a manifest beside them."""
