"""Which devices there are, and MLX's process-wide settings."""

import ctypes
import gc
import os
import sys
from pathlib import Path
from typing import Any, Literal

from opmill_ops.backend import BLAS, mx
from opmill_ops.errors import Invalid
from opmill_ops.modes import on_device

Device = Literal["gpu", "cpu"]

HAS_GPU = mx.is_available(mx.Device(mx.gpu))
# Metal compiles a fused kernel in a moment, and CUDA in seconds.
COMPILES_SLOWLY = mx.cuda.is_available()
# For a thread that runs plans: MLX recurses along a graph as it compiles and frees it.
STACK_BYTES = 512 << 20
# MLX keeps freed buffers for reuse, by default until they fill most of the memory.
CACHE_SHARE_OF_MEMORY = 1 / 16


def resolve_device(choice: str) -> Device:
    if choice == "gpu" and not HAS_GPU:
        raise Invalid("This host has no GPU that MLX can use: ask for 'cpu' or 'auto'.", "no_gpu")
    return "gpu" if HAS_GPU and choice != "cpu" else "cpu"


def configure(cache_dir: Path, host_bytes: int | None = None) -> None:
    """Call it before the first evaluation. Compiled kernels outlive a restart in `cache_dir`.

    `host_bytes` is the memory that this process may use, which a container may hold low.
    """
    kernels = cache_dir / f"kernels-{mx.__version__}"  # type: ignore[attr-defined]
    # MLX runs what it finds there, so nobody else may write to it.
    kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
    # An entry's source is written last. Without it, the writer was killed halfway.
    for binary in kernels.rglob("*.ptx"):
        source = binary.with_suffix(".cu")
        if not (source.exists() and source.stat().st_size):
            binary.unlink(missing_ok=True)
    for variable in ("MLX_PTX_CACHE_DIR", "MLX_CPU_CACHE_DIR"):
        os.environ.setdefault(variable, str(kernels))
    memory = total_memory() if HAS_GPU or host_bytes is None else host_bytes
    mx.set_cache_limit(int(memory * CACHE_SHARE_OF_MEMORY))


def total_memory() -> int:
    """Bytes on the GPU, or without one on the host."""
    info = mx.device_info(mx.gpu) if HAS_GPU else {}
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("total_memory") or info.get("memory_size") or host)


def describe_device() -> dict[str, Any]:
    backend = "metal" if mx.metal.is_available() else "cuda" if HAS_GPU else "cpu"
    return {
        "backend": backend,
        "name": str(mx.device_info(mx.gpu if HAS_GPU else mx.cpu).get("device_name", backend)),
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "blas": BLAS,
        "memory": {
            "total_bytes": total_memory(),
            "active_bytes": mx.get_active_memory(),
            "cached_bytes": mx.get_cache_memory(),
            "peak_bytes": mx.get_peak_memory(),
        },
    }


def release_memory() -> None:
    """Give freed buffers back to the system."""
    gc.collect()
    mx.clear_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_healthy(device: Device) -> bool:
    """Whether the device still computes. A GPU can stay unusable after a fault."""
    try:
        with on_device(device == "gpu"):
            return bool(mx.sum(mx.arange(4)).item() == 6)
    except RuntimeError:
        return False
