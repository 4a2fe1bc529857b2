import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from installed import torch

from isolayer.backends import lower
from isolayer.kernels.machinery.threads import Threads
from isolayer.layers import TopK

each_pool = pytest.mark.parametrize("in_openmp", [False, True])
X = np.random.default_rng(0).normal(size=(64, 4096)).astype(np.float32)


@each_pool
@pytest.mark.parametrize("most", [1, 2])
def test_each_row_is_done_once_on_as_many_threads_as_were_allowed(most, in_openmp):
    done, names, everyone = np.zeros(101), set(), threading.Barrier(most, timeout=30)

    def work(rows):
        if threading.get_ident() not in names:
            names.add(threading.get_ident())
            everyone.wait()
        done[rows] += 1

    Threads(most, in_openmp).for_rows(work, len(done), 10**6)
    assert (len(names), {*done}) == (most, {1})


@each_pool
def test_an_error_in_any_thread_reaches_the_caller(in_openmp):
    with pytest.raises(ZeroDivisionError):
        Threads(2, in_openmp).for_rows(lambda rows: 1 / (rows.start - 7), 16, 10**6)


def test_a_thread_may_outlive_the_main_one():
    script = """
import threading
from isolayer.kernels.machinery.threads import Threads
def work():
    threading.main_thread().join()
    Threads(2).for_rows(lambda rows: print(rows.start, end=""), 2, 10**6)
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("01", "")


def test_a_model_may_be_called_from_several_threads():
    model = lower(TopK(k=9), "torch", kernels="require")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, [X, -X] * 4))
    assert all(y.equal(model(x)) for x, y in zip([X, -X] * 4, results, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threads", [1, 2])
def test_and_from_a_data_loaders_forked_worker(threads):
    model = lower(TopK(k=9), "torch", kernels="require")
    expected = np.count_nonzero(model(X))  # so that the parent's threads have started
    loader = torch.utils.data.DataLoader(
        [X],
        num_workers=1,
        collate_fn=lambda batch: np.count_nonzero(model(torch.from_numpy(batch[0]))),
        worker_init_fn=lambda worker: torch.set_num_threads(threads),
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=60,
    )
    assert list(loader) == [expected]
