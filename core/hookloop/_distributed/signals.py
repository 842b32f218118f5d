"""The signals that schedulers and terminals send to every process of a job."""

import signal

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
