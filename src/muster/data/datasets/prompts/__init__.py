"""`prompt_datasets`: prompts, answers and chats, selected as DeepSpeed-Chat selects them. Start at `dataset.py`."""
