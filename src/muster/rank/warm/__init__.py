"""The warm start: import libraries once in a parent process, and fork the ranks from it.

Importing torch takes seconds, and normally every rank does it. A fork is nearly free, but it is only correct if each
import would have gone the same way in the rank. So the warm start predicts, and then verifies:

1. A rank records which libraries it imports, and what the script had changed by then: environment variables,
   `sys.path`, the working directory and monkey patches (`recorder`, `trace`, `patches`).
2. The next launch turns that record into a plan (`profile`). The first launch guesses a plan from the source.
3. The warm parent imports the plan's libraries (`preloader`). It records what each import read and changed (`observer`,
   `side_effects`), and leaves out the imports that would not survive a fork (`fork_safety`).
4. A forked rank starts with all preloaded modules hidden (`rank_imports`). When the script reaches an import, the rank
   checks that the import would read the same values as it did in the parent (`preloaded_import`). Only then does the
   script get the parent's modules.

A wrong prediction therefore costs time, and step 4 keeps it from changing a result.

Profiles are stored with `marshal`, which accepts only built-in types. That is why the records here are plain tuples.
"""
