"""Evidence that every backend gives a spec the meaning that the float64 reference gives it."""

from isolayer.conformance.report import Failure, Report
from isolayer.conformance.running import check

__all__ = ["Failure", "Report", "check"]
