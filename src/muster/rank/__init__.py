"""What runs under the ranks' Python, which need not be the agent's and need not have Muster installed.

`boot/sitecustomize.py` loads this folder as the package `_muster_rank`, so modules here import only each other, and
only relatively. Those that stay in a rank import next to nothing else: a module that we had loaded would hide a
user's file of the same name.
"""
