"""Reads text, so that it gives the same tokens however an editor saved it."""

import json
import re
import textwrap
import unicodedata
from pathlib import Path

from hookloop import ConfigError

_SNIFFED = 4096
# Lines of tables, and underlines: a small model that starts on one seldom gets out of it.
_DRAWINGS = re.compile(r"^ *(\|.*\||[-+=*~^]{3,})$", re.MULTILINE)


def read_text(path: Path, encoding: str) -> str:
    """The file's text, in NFC, with no byte-order mark, and a line feed after each line."""
    with path.open("rb") as file:
        head = file.read(_SNIFFED)
        # These three answers mean that the file begins with a byte-order mark.
        if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = marked
        # The head is checked first, because this may be a token file that does not fit in memory.
        _refuse_nul(path, _normalize(head.decode(encoding, "replace")))
        file.seek(0)
        try:
            text = _normalize(file.read().decode(encoding))
        except UnicodeDecodeError as error:
            line = (
                _normalize(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
            )
            raise ConfigError(
                f"{path}:{line}: the byte {error.object[error.start]:#04x} is not {encoding}. Set "
                "task.encoding to the file's encoding, such as cp1252, or mend the file."
            ) from None
    _refuse_nul(path, text)
    if not text:
        raise ConfigError(f"{path} has no text. Leave it out.")
    return text if text.endswith("\n") else text + "\n"


def _normalize(text: str) -> str:
    # Files joined by `cat` have marks in the middle too.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _refuse_nul(path: Path, text: str) -> None:
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ConfigError(
            f"{path}:{line}: a NUL byte, so this is not plain text. Remove a stray one, and "
            "unpack a compressed file. For a token file, set task.tokens to uint16, uint32 or npy. "
            "For UTF-16 with no byte-order mark, set task.encoding to utf-16-le or utf-16-be."
        )


def python_reference() -> str:
    """The help topics that come with CPython."""
    from pydoc_data.topics import topics

    text = _DRAWINGS.sub("", "\n\n".join(topics[name] for name in sorted(topics)))
    paragraphs = (textwrap.dedent(part).strip("\n") for part in text.split("\n\n"))
    # Topics quote each other at length, which would put validation text among the training text.
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"
