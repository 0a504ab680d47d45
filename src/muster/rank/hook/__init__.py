"""The hook that stays in every rank, and reports to the agent."""
