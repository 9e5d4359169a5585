"""The process in which `opmill doctor` runs its cases."""

from multiprocessing.connection import Connection

from opmill.cli.doctor import Suite, Verdict
from opmill.settings import Settings
from opmill_ops import conformance, device
from opmill_ops.errors import NotFound, OpmillError, quote
from opmill_ops.runner import Runner


def run_cases(argument: tuple[Settings, str, int, int]) -> None:
    settings, only, start, descriptor = argument
    parent = Connection(descriptor, readable=False)
    try:
        chosen = device.resolve_device(settings.device)
        cases = [case for case in conformance.load_cases() if only.lower() in case.name.lower()]
        if not cases:
            raise NotFound(f"No case has {quote(only)} in its name.")
    except OpmillError as error:
        parent.send(error)
        return
    # A server may be running, and MLX doesn't lock its cache of kernels.
    device.configure(settings.cache_dir / "doctor")
    names = [case.name for case in cases]
    listed = conformance.known_failures(), conformance.possible_failures(chosen)
    parent.send(Suite(chosen, device.describe_device(), names, *listed))
    runner = Runner(settings.limits)
    for case in cases[start:]:
        try:
            verdict = Verdict(conformance.check_case(case, runner, chosen))
        except Exception as error:
            verdict = Verdict(f"{type(error).__name__}: {error}", not device.is_healthy(chosen))
        parent.send(verdict)
    runner.close()
