"""Showing other people's text in a terminal."""

import re

# Control characters, line and paragraph separators, overrides of the direction of writing, and
# the lone surrogates that stand for undecodable bytes, which `print` cannot encode.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line, with Python's escapes for whatever a terminal would obey.

    Letters, spaces and joiners of every script stay as they are.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
