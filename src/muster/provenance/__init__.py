"""Records what a run was: its command, environment variables and code. `muster show`, `diff` and `rerun` read that."""
