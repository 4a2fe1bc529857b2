"""Evidence that every backend gives a spec the meaning that the float64 reference gives it."""

from isolayer.conformance.cases.case import Case
from isolayer.conformance.reports.report import Report
from isolayer.conformance.reports.results import Failure, Result
from isolayer.conformance.runner import check
from isolayer.conformance.suites import suite
from isolayer.conformance.workers.ports import Port

__all__ = ["Case", "Failure", "Port", "Report", "Result", "check", "suite"]
