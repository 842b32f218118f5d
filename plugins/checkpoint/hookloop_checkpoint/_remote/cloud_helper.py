"""The program that `cloud.py` starts. It answers pickled requests until its input ends."""

import os
import pickle
import re
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from obstore import exceptions
from obstore.store import from_url

_ENDPOINT = re.compile("AWS_ENDPOINT.*|GOOGLE_BASE_URL|AZURE_(STORAGE_)?ENDPOINT")
_WHY_UNSENT = re.compile(r"ConnectionRefused|ConnectionReset|TimedOut|dns error|Invalid[A-Z]\w+")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName", "PermanentRedirect")


def _open(url: str, timeout: float) -> Any:
    options: Any = {"timeout": timedelta(seconds=timeout)}
    endpoints = (value for name, value in os.environ.items() if _ENDPOINT.fullmatch(name))
    if any(value.startswith("http://") for value in endpoints):  # The user has asked for no TLS.
        options["allow_http"] = True
    # As for the providers' own tools, the prefix is plain text: `#` and `%20` mean themselves.
    url = quote(url, safe="/:")
    # The caller tries again, so that it can say so.
    return from_url(url, client_options=options, retry_config={"max_retries": 0})


def _serve(store: Any, method: str, target: Any, data: bytes = b"") -> object:
    if method == "get":
        return bytes(store.get(target).bytes())
    if method == "keys":
        return [each["path"] for page in store.list(target) for each in page]
    if method == "delete":
        try:
            store.delete(target)
        except FileNotFoundError:  # Some providers stop at a key that is not there.
            for key in target:
                with suppress(FileNotFoundError):
                    store.delete(key)
    else:
        mode = "create" if method == "create" else "overwrite"
        store.put(target, data, mode=mode, use_multipart=False)
    return None


def _describe(error: Exception) -> tuple[str, str]:
    """The kind of the error, and its message without the rest of the server's answer."""
    text, _, details = str(error).partition("\n\nDebug source")
    kind = "failed"
    if any(code in text for code in _NO_BUCKET) or "incorrectly configured region" in text:
        kind = "wrong"
    elif isinstance(error, FileNotFoundError):
        kind = "absent"
    elif isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        kind = "taken"
    elif isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        kind = "denied"
    elif re.search(r"status code: 40[13]|<Code>AccessDenied|\(code: AccessDenied", text):
        kind = "denied"  # A listing and a bulk delete have no error classes of their own.
    reasons = re.findall(r"<(?:Code|Message)>([^<]*)", text)
    if text.endswith("error sending request"):  # Only the details say why, as in a refused port.
        reasons = [f"({why})" for why in _WHY_UNSENT.findall(details)]
    return kind, " ".join(" ".join([text.partition("<")[0], *reasons]).split())


def main(url: str, timeout: float) -> None:
    store = None
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            store = store or _open(url, timeout)
            answer = "done", _serve(store, *request)
        except Exception as error:
            kind, message = _describe(error)
            answer = "wrong" if store is None else kind, message
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The job has ended.
        main(sys.argv[1], float(sys.argv[2]))
    os._exit(0)
