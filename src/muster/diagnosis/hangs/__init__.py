"""Explains a hang from the stacks and collectives of all ranks.

`wait_graph.py` works out who waits for whom, and `hang_report.py` turns that into a warning or a cause. The
coordinator's `hang_detector.py` decides when to ask for the stacks.
"""
