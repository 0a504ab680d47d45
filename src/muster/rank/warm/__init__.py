"""The warm start: import libraries once in a parent process, and fork the ranks from it."""
