"""What people write today, in each framework and with the usual libraries."""

from typing import Any

import numpy as np


def top_k(backend: str, k: int) -> Any:
    def in_torch(x: Any) -> Any:
        values, indices = x.topk(k, sorted=False)
        return x.new_zeros(x.shape).scatter_(1, indices, values)

    def in_jax(x: Any) -> Any:
        import jax

        values, indices = jax.lax.top_k(x, k)
        targets = jax.numpy.zeros_like(x).at[np.arange(len(x))[:, None], indices]
        return targets.set(values, unique_indices=True, mode="promise_in_bounds")

    def in_tensorflow(x: Any) -> Any:
        import tensorflow as tf

        (rows, width), (values, indices) = x.shape, tf.math.top_k(x, k, sorted=False)
        flat = indices + tf.range(rows)[:, None] * width
        return tf.reshape(tf.scatter_nd(flat[..., None], values, (rows * width,)), x.shape)

    return {"torch": in_torch, "jax": in_jax, "tensorflow": in_tensorflow}[backend]


def top_k_product(backend: str, k: int) -> Any:
    select = top_k(backend, k)
    return lambda x, weight: select(x) @ weight


def masked_dense(backend: str, mask: np.ndarray) -> Any:
    if backend == "torch":
        import torch

        from isolayer.backends.torch.timed_call import DEVICE

        flags = torch.tensor(mask, device=DEVICE)
        return lambda x, w, b: torch.relu(torch.addmm(b, x, torch.where(flags, w, 0)))
    if backend == "jax":
        import jax

        return lambda x, w, b: jax.nn.relu(x @ jax.numpy.where(mask, w, 0) + b)
    import tensorflow as tf

    flags = tf.constant(mask)
    return lambda x, w, b: tf.nn.relu(x @ tf.where(flags, w, 0) + b)


def cdist_and_topk(k: int) -> Any:
    import torch

    return lambda x: torch.cdist(x, x).topk(k + 1, largest=False).values[:, 1:].square()


def nflows_spline(bound: float) -> Any:
    from nflows.transforms.splines import unconstrained_rational_quadratic_spline as spline

    return lambda *arrays: spline(*arrays, tail_bound=bound)


def zuko_spline(bound: float) -> Any:
    from zuko.transforms import MonotonicRQSTransform

    return lambda x, *parameters: MonotonicRQSTransform(*parameters, bound=bound).call_and_ladj(x)


def pzflow_spline(bound: float) -> Any:
    import jax
    from pzflow.utils import RationalQuadraticSpline

    def spline(x: Any, widths: Any, heights: Any, slopes: Any) -> Any:
        sizes = (2 * bound * jax.nn.softmax(each) for each in (widths, heights))
        return RationalQuadraticSpline(x, *sizes, jax.nn.softplus(slopes), bound)

    return spline


def recurrence_by_scan(a: Any, b: Any) -> Any:
    import jax

    def step(h: Any, given: Any) -> Any:
        return (given[0] * h + given[1],) * 2

    start = jax.numpy.zeros_like(b[:, 0])
    return jax.lax.scan(step, start, (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)


def recurrence_in_parallel(a: Any, b: Any) -> Any:
    import jax

    def compose(first: Any, second: Any) -> Any:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return jax.lax.associative_scan(compose, (a, b), axis=1)[1]


def recurrence_by_loop(a: Any, b: Any) -> Any:
    """With `unbind`, since the gradient of each `a[:, t]` would be as large as `a`."""
    import torch

    states = [torch.zeros_like(b[:, 0])]
    for factor, term in zip(a.unbind(1), b.unbind(1), strict=True):
        states.append(torch.addcmul(term, factor, states[-1]))
    return torch.stack(states[1:], 1)


def product_by_groups(x: Any, weights: Any, ids: Any) -> Any:
    """With `split` and `unbind`, whose gradients are not padded to the whole array."""
    import torch

    order = ids.argsort()
    parts = x.index_select(0, order).split(ids.bincount(minlength=len(weights)).tolist())
    y = torch.cat([part @ matrix for part, matrix in zip(parts, weights.unbind(), strict=True)])
    return torch.empty_like(y).index_copy_(0, order, y)
