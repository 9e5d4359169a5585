"""MLX, configured before it loads. Every other module takes `mx` from here."""

import os

from opmill_ops import blas

__all__ = ["BLAS", "mx"]

# float32 means float32: TF32 has a thousand times the error.
os.environ["MLX_ENABLE_TF32"] = "0"
# A server meets more convolution shapes than this check tolerates.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
BLAS = blas.load()

import mlx.core as mx  # noqa: E402, TID251
