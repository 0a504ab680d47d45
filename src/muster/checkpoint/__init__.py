"""Save and resume the state of any training script, under any launcher or none.

A *save* is in a folder or an object store, and outlives the job. A *snapshot* is in the memory of the job's hosts, and
outlives the ranks, so a restart repeats almost no work. Only the names in `__all__` are public.
"""

from muster.checkpoint.errors import CheckpointError
from muster.checkpoint.saver import Saver

__all__ = ["CheckpointError", "Saver"]
