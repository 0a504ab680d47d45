"""`gpt_datasets`: Megatron's GPT samples and blends, in Megatron's order. Start at `builder.py`."""
