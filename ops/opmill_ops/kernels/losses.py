"""Classification losses."""

from typing import Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.numerics import total
from opmill_ops.kernels.softmax import log_softmax
from opmill_ops.op import op
from opmill_ops.params import Float, Index
from opmill_ops.trace import guard_index

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@op("NegativeLogLikelihoodLoss")
def nll_loss(
    log_probabilities: Float,
    target: Index,
    weight: Float | None = None,
    /,
    *,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
) -> mx.array:
    """The negated entries of [batch, classes, ...] at `target`, weighted by their classes."""
    shape = log_probabilities.shape
    if len(shape) < 2 or target.shape != (shape[0], *shape[2:]):
        raise Invalid("Give scores [N, C, ...] and a target [N, ...].", "invalid_shape")
    if weight is not None and weight.shape != shape[1:2]:
        raise Invalid(f"The weight needs shape [{shape[1]}], one a class.", "invalid_shape")
    counts = mx.ones(target.shape, mx.bool_)
    if ignore_index is not None:
        counts = target.astype(mx.int64) != mx.array(ignore_index, mx.int64)
        target = mx.where(counts, target, 0)
    target = guard_index(target, shape[1], negative=False)
    if target.size == 0:
        losses = weights = mx.zeros(target.shape, log_probabilities.dtype)
    else:
        picked = mx.take_along_axis(log_probabilities, target[:, None], 1).squeeze(1)
        weights = counts.astype(picked.dtype) * (1 if weight is None else weight[target])
        losses = mx.where(counts, -picked, 0) * weights
    if reduction == "none":
        return losses
    loss = total(losses.flatten(), [0])
    return (loss if reduction == "sum" else loss / total(weights.flatten(), [0])).squeeze()


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Float,
    target: Index,
    weight: Float | None = None,
    /,
    *,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
) -> tuple[mx.array, mx.array]:
    """nll_loss of the log-softmax of `scores` [batch, classes, ...], and that log-softmax."""
    logs = log_softmax(scores, axis=1)
    return nll_loss(logs, target, weight, reduction=reduction, ignore_index=ignore_index), logs
