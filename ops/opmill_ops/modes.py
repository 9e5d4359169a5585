"""MLX's default device and compile mode, for each thread.

MLX has one of each for the whole process, so a model that loads on one thread would move another's
ops to the wrong device. A thread therefore holds a lock while it has a mode set, and gives way
whenever it waits for the device or starts on another node.
"""

import ctypes
import threading
from typing import NamedTuple

from opmill_ops.backend import mx

# `mlx::core::set_compile_mode` and its enum are public, but have no Python binding.
_set_compile_mode = ctypes.CDLL(mx.__file__)["_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"]
_NO_FUSE, _ENABLED = 2, 3


class _Modes(NamedTuple):
    device: mx.Device | mx.DeviceType
    fused: bool


class _Own(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Modes] = []


_DEFAULT = _Modes(mx.default_device(), fused=False)
_set_compile_mode(_NO_FUSE)
_own = _Own()
_lock = threading.Lock()
# Whoever waits for the lock holds this, so a thread that gives way can't take the lock right back.
_turnstile = threading.Lock()


class Using:
    """A `with` block in which this thread has these modes. None keeps the outer block's."""

    __slots__ = ("_device", "_fused")

    def __init__(self, device: mx.DeviceType | None = None, *, fused: bool | None = None) -> None:
        self._device, self._fused = device, fused

    def __enter__(self) -> None:
        stack = _own.stack
        outer = stack[-1] if stack else _DEFAULT
        modes = _Modes(
            outer.device if self._device is None else self._device,
            outer.fused if self._fused is None else self._fused,
        )
        if not stack:
            _acquire()
        stack.append(modes)
        _switch(outer, modes)

    def __exit__(self, *_: object) -> None:
        stack = _own.stack
        _switch(stack.pop(), stack[-1] if stack else _DEFAULT)
        if not stack:
            _lock.release()


def on_device(on_gpu: bool) -> Using:
    return Using(mx.gpu if on_gpu else mx.cpu)


def wait_for(arrays: list[mx.array], *, finished: bool = True) -> None:
    """Evaluate the arrays, or only start to, while other threads have their turn."""
    stack = _own.stack
    if stack:
        _switch(stack[-1], _DEFAULT)
        _lock.release()
    try:
        (mx.eval if finished else mx.async_eval)(arrays)
    finally:
        if stack:
            _acquire()
            _switch(_DEFAULT, stack[-1])


def give_way() -> None:
    if _turnstile.locked():
        wait_for([])


def _acquire() -> None:
    with _turnstile:
        _lock.acquire()


def _switch(old: _Modes, new: _Modes) -> None:
    if new.device is not old.device:
        mx.set_default_device(new.device)
    if new.fused != old.fused:
        _set_compile_mode(_ENABLED if new.fused else _NO_FUSE)
