"""The exception raised for invalid input."""

from visitant.terminal import escape_control_characters


class InputError(ValueError):
    """Raised for an invalid table, file or argument. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())
