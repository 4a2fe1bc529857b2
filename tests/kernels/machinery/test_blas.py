import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from isolayer.kernels.machinery import blas
from isolayer.kernels.machinery.threads import Threads

MANY = 10**9


@pytest.fixture
def count():
    """It reads the number of OpenBLAS's threads, which starts at 3."""
    if blas._ONE_THREAD is None:
        pytest.skip("NumPy has another BLAS")
    with threadpool_limits(3, "blas"):
        yield blas._ONE_THREAD.count


def test_the_last_caller_to_leave_gives_blas_its_threads_back(count):
    has_entered, may_leave, seen = threading.Event(), threading.Event(), []

    def wait(task):
        has_entered.set()
        may_leave.wait(60)
        seen.append(count())

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(blas.for_products, wait, [0], MANY, Threads(1))
        has_entered.wait(60)
        blas.for_products(lambda task: seen.append(count()), range(5), MANY, Threads(2))
        may_leave.set()
        other.result()
    assert (seen, count()) == ([1] * 6, 3)


def test_an_error_gives_them_back_too(count):
    with pytest.raises(ZeroDivisionError):
        blas.for_products(lambda task: 1 / task, [1, 0, 1], MANY, Threads(2))
    assert count() == 3


def test_with_another_blas_the_tasks_take_turns(monkeypatch):
    monkeypatch.setattr(blas, "_ONE_THREAD", None)
    seen = []
    blas.for_products(lambda x: seen.append((x, threading.get_ident())), range(4), MANY, Threads(2))
    assert seen == [(task, threading.get_ident()) for task in range(4)]
