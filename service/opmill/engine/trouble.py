"""What an exception in the engine means for the client, and for the engine."""

import logging
import os
from typing import NoReturn

from opmill.engine.messages import Device
from opmill.faults import EngineFault
from opmill_ops.device import is_healthy
from opmill_ops.errors import LimitExceeded, OpmillError

log = logging.getLogger(__name__)


def as_reply(error: Exception, device: Device) -> OpmillError:
    """Call it while the work is still marked in the pulse: it may end the process."""
    if isinstance(error, OpmillError):
        # Its frames would keep tensors alive.
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
    if isinstance(error, MemoryError):
        return LimitExceeded("The server has too little free memory for this.", "out_of_memory")
    log.error("The engine met an unexpected error", exc_info=error)
    check_device(device)
    return EngineFault(f"The engine failed ({type(error).__name__}); its log has the details.")


def check_device(device: Device) -> None:
    if not is_healthy(device):
        give_up("The device is no longer usable")


def give_up(reason: str) -> NoReturn:
    """Leave it to the supervisor. MLX would hang or abort in an orderly exit."""
    log.error("%s; the engine is stopping", reason)
    os._exit(os.EX_SOFTWARE)
