"""From what the user typed to rows: `find` gives sources, `pieces` cuts one, and `Rows` reads a piece."""

from muster.data.sources.locate import find, find_splits
from muster.data.sources.model import FORMATS, Piece, Source
from muster.data.sources.rows import Rows, columns, pieces

__all__ = ["FORMATS", "Piece", "Rows", "Source", "columns", "find", "find_splits", "pieces"]
