"""The hook: the code that stays in every rank and reports to the agent. Start with `hook.py`."""
