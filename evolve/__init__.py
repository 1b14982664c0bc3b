"""Campaigns. The names here are the Python interface; the modules below are internal."""

from device_agents.records import InfrastructureError, InputError
from evolve.api import devices, evaluate, export, run, status, tune
from evolve.background import start
from evolve.desk_api import ask, tell
from evolve.optimizing import optimize
from evolve.rebinning import rebin
from evolve.reporting import report
from evolve.snapshots import snapshot
from evolve.steering import steer
from evolve.verifying import verify

__all__ = [
    "InfrastructureError",
    "InputError",
    "ask",
    "devices",
    "evaluate",
    "export",
    "optimize",
    "rebin",
    "report",
    "run",
    "snapshot",
    "start",
    "status",
    "steer",
    "tell",
    "tune",
    "verify",
]
