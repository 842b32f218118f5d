"""Reports on data, gradients, spikes and memory, and replays a step that failed."""

from hookloop_debug._fields import Fields
from hookloop_debug._plugin import Debug
from hookloop_debug._replay import Finding, replay

__all__ = ["Debug", "Fields", "Finding", "replay"]
