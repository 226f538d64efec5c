"""Escaping of control characters in text that is printed to a terminal."""

import re

# C0 and C1 controls except tab and line feed, and the marks that reorder bidirectional text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace each control character with its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
