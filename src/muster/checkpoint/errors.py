"""The errors of saving and loading."""

from muster.errors import MusterError


class CheckpointError(MusterError):
    """A checkpoint cannot be written, or cannot be loaded into the script's state.

    Args:
        message: What failed, and where. Also available as `error.message`.
        evidence: Details that show the cause. Also `error.evidence`.
        hint: What to do next. Also `error.hint`.

    Example:
        ```python
        try:
            step = saver.load()
        except checkpoint.CheckpointError as error:
            print(error.message, error.hint)
        ```
    """

    def __str__(self) -> str:
        """Include the evidence and the hint, since nothing calls `render` when the error ends a user's script."""
        return self.render().removeprefix("muster: error: ")


class DirectoryError(CheckpointError):
    """The directory cannot be used at all. As with any mistake in the arguments, a recipe exits with 2."""

    exit_code = 2


class Unusable(Exception):
    """A checkpoint is damaged or incomplete, so an older one is to be tried. The text says why."""
