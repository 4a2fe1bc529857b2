"""Evidence that every backend gives a spec the meaning that the float64 reference gives it."""

from isolayer.conformance.cases import Case
from isolayer.conformance.ports import Port
from isolayer.conformance.report import Failure, Report, Result
from isolayer.conformance.running import check
from isolayer.conformance.suites import suite

__all__ = ["Case", "Failure", "Port", "Report", "Result", "check", "suite"]
