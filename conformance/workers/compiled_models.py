"""A cache of compiled generated models, for the next case of the same shape."""

import numpy as np

from isolayer.backends.runtime.models import places
from isolayer.conformance.cases.case import Case
from isolayer.conformance.workers.drivers.base import AnyDriver

# Only those of the latest class, since graphs take much memory.
_KEPT: dict[type, dict[object, AnyDriver]] = {}


def reuse_compiled(driver: AnyDriver, case: Case, *options: object) -> AnyDriver:
    """An earlier model that differs only in its fields and streams, or else this one."""
    if (kind := type(driver.model)) not in _KEPT:
        _KEPT.clear()
    constants = (x.array for x in places(driver.model).values() if x.slot.role == "constant")
    key = (
        *options,
        case.method,
        case.training,
        *((x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in case.arguments.values()),
        *(driver.to_numpy(array).tobytes() for array in constants),
    )
    return _KEPT.setdefault(kind, {}).setdefault(key, driver)
