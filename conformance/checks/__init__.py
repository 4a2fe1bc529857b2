"""The checks, with a file for each. They compare what a worker observed with the oracle."""

from isolayer.conformance.checks.base import Check
from isolayer.conformance.checks.compiled import Compiled
from isolayer.conformance.checks.dtype import Dtype
from isolayer.conformance.checks.gradients import Gradients
from isolayer.conformance.checks.kernels import Kernels
from isolayer.conformance.checks.placement import Placement
from isolayer.conformance.checks.roles import Roles
from isolayer.conformance.checks.sparsity import Sparsity
from isolayer.conformance.checks.state import State
from isolayer.conformance.checks.values import Values

# In the order of a report's rows.
CHECKS: dict[str, type[Check]] = {
    check.name: check
    for check in (Values, Gradients, Roles, Placement, Sparsity, Dtype, State, Compiled, Kernels)
}
