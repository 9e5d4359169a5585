"""Deploy replicas to a running Ray cluster, or to a private one on this machine."""

import logging
import math
import os
import secrets
import signal
import socket
from contextlib import suppress
from importlib.util import find_spec
from unittest.mock import patch

from opmill.faults import Unavailable
from opmill.logs import configure_logging
from opmill.settings import Settings
from opmill_ops.errors import Invalid

# Ray reads these as it is imported, which is why the functions below import it themselves.
_PRIVATE_CLUSTER = {
    # Loopback only, on every system. Ray otherwise finds its address by aiming at a public DNS.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whoever can use Ray's ports can run code as this user.
    "RAY_AUTH_MODE": "token",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it would listen on every address
    "RAY_worker_niceness": "0",  # not 15, at which any other program starves the replicas
    "RAY_DEDUP_LOGS": "0",
}


def deploy(settings: Settings, replicas: int, address: str | None) -> None:
    """With an `address`, return once the replicas are up. Without, serve until SIGINT or SIGTERM.

    Raises OpmillError if it can't.
    """
    if find_spec("ray") is None:
        raise Unavailable("Ray is not installed. Install opmill with its `ray` extra.")
    configure_logging(settings)
    # Under `uv run`, Ray would copy the current folder and install it again for each process.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if address and address != "local":  # Ray's word for a new cluster
        _deploy_to(address, settings, replicas)
    else:
        _serve_privately(settings, replicas)


def _deploy_to(address: str, settings: Settings, replicas: int) -> None:
    if not (settings.api_key or settings.allow_no_key):
        raise Invalid(
            "A cluster's proxies may listen beyond loopback, whatever --host says. Set a key"
            " (--api-key or OPMILL_API_KEY), or opt out with OPMILL_ALLOW_NO_KEY=1."
        )
    import ray

    from opmill.ray_serve.application import run_application

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(f"Can't join a Ray cluster at {address!r}: {error}") from None
    run_application(settings, replicas, max_cpus=1)


def _serve_privately(settings: Settings, replicas: int) -> None:
    settings = settings.model_copy(update={"port": _free_port(settings)})
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    os.environ.update(_PRIVATE_CLUSTER, RAY_AUTH_TOKEN=token)
    import ray
    from ray import serve

    from opmill.ray_serve.application import run_application

    # With the dashboard off, its process only gathers usage figures. Even with those off, it asks
    # the cloud metadata addresses where it runs, and no setting stops that.
    no_dashboard = patch("ray._private.node.Node.start_api_server")
    # The full agent loads so much that a busy machine misses Ray's fixed deadline for it.
    small_agent = patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
    with no_dashboard, small_agent:
        try:
            ray.init(
                "local",
                include_dashboard=False,
                resources={"TPU": 0},  # Ray describes a TPU by asking the metadata address too
                logging_level=logging.WARNING,
            )
        except Exception as error:  # Ray's own timeouts have no narrower type
            raise Unavailable(f"Ray could not start: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            handle = run_application(settings, replicas, max_cpus=math.inf)
            with suppress(KeyboardInterrupt):
                while True:
                    signal.pause()
            # Serve's own shutdown ends the proxy first, and with it every request in flight.
            with suppress(TimeoutError):
                draining = handle.broadcast("drain")
                draining.results(timeout_s=settings.drain_seconds, return_exceptions=True)
    finally:
        serve.shutdown()
        ray.shutdown()


def _free_port(settings: Settings) -> int:
    """Ray's proxy would share a port with another one, and can't say which it took for 0."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        with socket.create_server((settings.host, settings.port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise Unavailable(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}."
        ) from None
