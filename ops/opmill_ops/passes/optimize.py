"""The passes that every ONNX model goes through."""

from opmill_ops.limits import Limits
from opmill_ops.passes.activations import fuse_activations
from opmill_ops.passes.attention import fuse_attention
from opmill_ops.passes.batch_norm import fold_batch_norm
from opmill_ops.passes.bottlenecks import fuse_bottlenecks
from opmill_ops.passes.channels_last import keep_channels_last
from opmill_ops.passes.duplicates import merge_duplicates
from opmill_ops.passes.editor import Rewriter
from opmill_ops.passes.einsums import lower_einsums
from opmill_ops.passes.fold import FoldConstants
from opmill_ops.passes.identities import drop_identities
from opmill_ops.passes.linear import fuse_linear
from opmill_ops.passes.norms import fuse_norms
from opmill_ops.passes.projections import merge_projections, split_heads_together
from opmill_ops.passes.repack import repack_weights
from opmill_ops.passes.residuals import move_biases_to_norms
from opmill_ops.passes.rotary import fuse_rotary
from opmill_ops.passes.softmax import fuse_softmax
from opmill_ops.passes.transposes import merge_transposes
from opmill_ops.passes.used_rows import compute_used_rows


def optimize(rewriter: Rewriter, limits: Limits) -> None:
    rewriter.apply(
        drop_identities,
        repack_weights,
        merge_duplicates,
        FoldConstants(limits),
        merge_duplicates,
        fold_batch_norm,
        fuse_activations,
        fuse_norms,
        fuse_softmax,
        lower_einsums,
        fuse_rotary,
        merge_transposes,
        fuse_attention,
        keep_channels_last,
        merge_transposes,
        fuse_linear,
        fuse_bottlenecks,
        merge_projections,
        split_heads_together,
        move_biases_to_norms,
        compute_used_rows,
    )
