"""Many runs of one config: grids, random and TPE search, and pruning, on Optuna."""

from hookloop_sweep._plugin import SweepTrial
from hookloop_sweep._report import report

__all__ = ["SweepTrial", "report"]
