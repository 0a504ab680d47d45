"""One module for each command. Each has a `main` that takes arguments and returns an exit code."""
