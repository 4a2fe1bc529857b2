"""`tf.custom_gradient` that survives `tf.vectorized_map`, which would drop it in silence."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from isolayer.backends.tensorflow import private

_Tensors: TypeAlias = Sequence[tf.Tensor]
# (upstream gradients, results, operands) -> the gradients of the first operands. It may run in
# another graph than the call, so it gets every tensor that it needs.
Rule: TypeAlias = Callable[[_Tensors, _Tensors, _Tensors], _Tensors]


def with_rule(function: Callable[..., _Tensors], rule: Rule, operands: _Tensors) -> list[tf.Tensor]:
    """The results of `function(*operands)`, whose gradient is `rule`."""

    def with_pullback(*given: tf.Tensor) -> Any:
        def pull_back(*upstream: Any) -> Any:
            # `results` are those that are returned, so a second derivative follows the rule too.
            return rule([*map(tf.convert_to_tensor, upstream)], results, given)

        return [*map(tf.identity, function(*given))], pull_back

    results = custom_gradient(with_pullback, rule, [*map(tf.identity, operands)])
    return results


def custom_gradient(
    function: Callable[..., Any], rule: Rule, operands: _Tensors
) -> list[tf.Tensor]:
    """`function` gives results and their pullback. Once it is mapped, `rule` stands for that."""

    @tf.custom_gradient
    def op(*given: tf.Tensor) -> Any:
        results, pull_back = function(*given[: len(operands)])

        def padded(*upstream: Any) -> list[Any]:
            gradients = pull_back(*upstream)
            return [*gradients, *[None] * (len(given) - len(gradients))]

        return [*results], padded

    if tf.executing_eagerly() or private.is_saving():
        return op(*operands)
    # An op with no mapped operand would be copied, and lose its rule. This always counts as mapped.
    results = op(*operands, tf.TensorArray(tf.int32, 1, element_shape=[]).stack())
    count = len(results)

    def convert(inputs: Sequence[tuple[tf.Tensor, bool]], size: Any) -> list[Any]:
        return [*_mapped(rule, inputs[:count], inputs[count:-1], size), *inputs[count:]]

    private.when_vectorized(results[0].op, convert)
    return results


def _mapped(rule: Rule, results: Any, operands: Any, size: Any) -> list[tuple[tf.Tensor, bool]]:
    """Each of the results and operands is a tensor, and whether it has the mapped axis."""
    tensors, flags = zip(*operands, strict=True)
    is_mapped = any(flags) or any(flag for _, flag in results)
    values = [y if flag or not is_mapped else tf.repeat(y[None], size, 0) for y, flag in results]

    def for_each(upstream: _Tensors, found: _Tensors, given: _Tensors) -> _Tensors:
        def for_one(rows: Any) -> Any:
            own = iter(rows[2])
            each = [next(own) if flag else x for x, flag in zip(given, flags, strict=True)]
            return [*map(tf.convert_to_tensor, rule(rows[0], rows[1], each))]

        mapped = [x for x, flag in zip(given, flags, strict=True) if flag]
        gradients = tf.vectorized_map(for_one, ([*upstream], [*found], mapped), warn=False)
        pairs = zip(gradients, flags, strict=False)
        return [gradient if flag else tf.reduce_sum(gradient, 0) for gradient, flag in pairs]

    constants = [*map(tf.stop_gradient, values)]
    outputs = with_rule(lambda *_: constants, for_each if is_mapped else rule, tensors)
    return [(y, is_mapped) for y in outputs]
