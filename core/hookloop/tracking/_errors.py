"""Makes the errors of a tracker's client fit for a log."""

import textwrap

from hookloop.tracking._secrets import without_passwords


def explain(error: BaseException) -> str:
    """One line. HTTP clients bury a refusal or a timeout under several errors of their own."""
    cause = error
    while cause.__context__ is not None:
        cause = cause.__context__
    text = without_passwords(str(error)).rstrip(".") or type(error).__name__
    if cause is not error and isinstance(cause, OSError):
        return f"{textwrap.shorten(text, 130)} ({without_passwords(str(cause))})"
    return textwrap.shorten(text, 400)
