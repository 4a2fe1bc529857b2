"""Solvers and factorisations."""

from isolayer.importers.operands import UntranslatableError, Use
from isolayer.importers.operators.table import translates

for _name in "inv", "det", "slogdet", "svdvals":
    translates(f"linalg_{_name}")(f"ops.linalg.{_name}(x)")
translates("linalg_cholesky")("ops.linalg.cholesky(x, upper=upper)")


@translates("linalg_cholesky_ex linalg_inv_ex")
def _unchecked(op: Use) -> str:
    op.only(0)
    return "ops.linalg.inv(x)" if "inv" in op.name else "ops.linalg.cholesky(x, upper=upper)"


@translates("linalg_solve")
def _solve(op: Use) -> str:
    if not op.left:
        return "ops.linalg.solve(x.mT, B.mT).mT"
    if op.B.ndim > 1 and op.B.shape == op.x.shape[:-1]:  # a batch of vectors
        return "ops.linalg.solve(x, B[..., None])[..., 0]"
    return "ops.linalg.solve(x, B)"


@translates("linalg_solve_triangular")
def _solve_triangular(op: Use) -> str:
    operands, upper = ("x, B", op.upper) if op.left else ("x.mT, B.mT", not op.upper)
    options = f"upper={upper}" + ", unitriangular=True" * op.unitriangular
    return f"ops.linalg.solve_triangular({operands}, {options})" + ".mT" * (not op.left)


@translates("linalg_eigh linalg_eigvalsh")
def _eigenvalues(op: Use) -> str:
    if 1 in op.used:
        raise UntranslatableError("each framework gives eigenvectors signs of its own")
    op.gives = [0]
    return f"ops.linalg.eigh({'x' if op.UPLO == 'L' else 'x.mT'})[0]"
