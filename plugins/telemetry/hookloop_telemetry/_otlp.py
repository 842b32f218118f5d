"""Decides whether spans leave the machine, and runs the process that sends them.

The sender is a process because the exporter's retries draw from the global `random`, which in a
thread would change the training. A process also spares the loop the SDK's import, can be ended on
time, and outlives a job that gets SIGKILL.
"""

import logging
import os
import subprocess
import sys
from importlib import metadata

from hookloop_telemetry._files import RankFiles

logger = logging.getLogger("hookloop.telemetry")

SHUTDOWN_SECONDS = 1.5
"""The seconds that the sender gets once the launch is over."""

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}


def _setting(name: str) -> str:
    """An `OTEL_EXPORTER_OTLP_` variable. The one for traces wins over the general one."""
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, (os.environ.get(each, "").strip() for each in names)), "")


def transport() -> str | None:
    return _EXPORTERS.get(_setting("PROTOCOL") or "http/protobuf")


def why_unavailable() -> str | None:
    """Why spans cannot be sent, with the fix."""
    if transport() is None:
        return f"the OTLP protocol is '{_setting('PROTOCOL')}'. Use 'http/protobuf' or 'grpc'."
    package = f"opentelemetry-exporter-otlp-proto-{transport()}"
    try:
        metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"OTLP needs the OpenTelemetry SDK. Run: pip install {package}"
    return None


def is_wanted(option: bool | None, *, explain: bool) -> bool:
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if option is False or disabled or (listed and "otlp" not in listed):
        return False
    if not (option or listed or _setting("ENDPOINT")):
        return False
    if (problem := why_unavailable()) and explain:
        logger.warning("the OTEL_* variables ask for spans, but none is sent: %s", problem)
    return problem is None


class OtlpSender:
    """Owns the process that sends one rank's spans to an OTLP receiver."""

    def __init__(self, files: RankFiles) -> None:
        self._rank = files.rank
        self._error_log = files.log.with_suffix(".otlp.log")
        module = f"{__package__}._otlp_sender"
        with self._error_log.open("wb") as error_log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(files.folder), str(files.rank)],
                stdin=subprocess.PIPE,
                stdout=error_log,
                stderr=error_log,
                start_new_session=True,  # a signal to the job must leave it time to send the end
            )

    def close(self) -> None:
        with self._process as process:
            try:
                process.communicate(b"\n", timeout=SHUTDOWN_SECONDS)
            except subprocess.TimeoutExpired:
                pass
            finally:
                process.kill()
        if process.returncode != 0 and self._rank == 0:
            logger.warning("not all spans reached the OTLP receiver. See %s", self._error_log)
