"""From what the user typed to rows: `find` gives sources, `pieces` cuts one, and `Rows` reads a piece."""

from muster.data.sources.locate import Paths, find, find_splits, listed
from muster.data.sources.model import Piece, Source
from muster.data.sources.reader import NoColumn
from muster.data.sources.rows import Rows, columns, pieces

__all__ = ["NoColumn", "Paths", "Piece", "Rows", "Source", "columns", "find", "find_splits", "listed", "pieces"]
