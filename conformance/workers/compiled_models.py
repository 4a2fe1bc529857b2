"""Keeps generated models that have been compiled, for the next case of the same shape."""

from typing import Any

import numpy as np

from isolayer.backends.runtime.models import places
from isolayer.conformance.cases.case import Case
from isolayer.conformance.workers.drivers.base import Driver

# Only those of the latest class, since graphs take much memory.
_KEPT: dict[type, dict[Any, Driver]] = {}


def warm_twin(driver: Driver, case: Case, *options: object) -> Driver:
    """An earlier model that differs only in its fields and streams, or else this one."""
    if (kind := type(driver.model)) not in _KEPT:
        _KEPT.clear()
    constants = (x.array for x in places(driver.model).values() if x.slot.role == "constant")
    key = (
        *options,
        case.method,
        case.training,
        *(x.shape if isinstance(x, np.ndarray) else x for x in case.arguments.values()),
        *(driver.to_numpy(array).tobytes() for array in constants),
    )
    return _KEPT.setdefault(kind, {}).setdefault(key, driver)
