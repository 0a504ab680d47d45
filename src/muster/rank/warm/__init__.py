"""The warm start: import libraries once in a parent process, and fork the ranks from it.

1. A rank records which libraries it imports, and what the script had set by then (`trace`, `rank_imports`).
2. The next launch turns that record into a plan (`profile`). The first launch guesses one from the source.
3. The parent imports the plan's libraries (`preload`). It notes what each import read and changed (`observer`,
   `side_effects`), and leaves out those that would not survive a fork (`fork_safety`).
4. A forked rank starts with all of them hidden. When the script reaches an import, the rank checks that the import
   would have seen the same as it saw in the parent, and only then takes the parent's modules (`preloaded`).

So the plan is only a prediction. A wrong one costs time, and step 4 keeps it from changing a result.
"""
