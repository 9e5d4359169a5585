"""The real engine, with the ways in which MLX can fail wired to a request's seed."""

import ctypes
import faulthandler
import os
import resource
import signal
import time

CRASH, HANG, RAISE, WEDGE_DEVICE, HELD = range(9001, 9006)
POISON = b"a file that crashes the parser"
TAR_PIT = b"a file that the parser never finishes"


def crash():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(60)


def main(boot):
    from opmill.engine import loading, trouble
    from opmill.engine.main import main as real_main
    from opmill_ops.runner import Runner

    real_launch, real_import = Runner.launch, loading.import_onnx

    def launch(self, jobs):
        seeds = {job.seed for job in jobs}
        if CRASH in seeds:
            crash()
        if HANG in seeds:
            ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock: no thread can help
        if WEDGE_DEVICE in seeds:
            trouble.is_healthy = lambda device: False
        if seeds & {RAISE, WEDGE_DEVICE}:
            raise RuntimeError("the device failed")
        if HELD in seeds:
            while not (boot.scratch / "go").exists():
                time.sleep(0.005)
            (boot.scratch / "go").unlink()
        return real_launch(self, jobs)

    def import_onnx(path, limits):
        if path.read_bytes() == POISON:
            crash()
        if path.read_bytes() == TAR_PIT:
            time.sleep(600)
        return real_import(path, limits)

    Runner.launch, loading.import_onnx = launch, import_onnx
    real_main(boot)
