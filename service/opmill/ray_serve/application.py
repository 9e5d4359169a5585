"""The Serve application: each replica is the ordinary app, with an engine process of its own."""

import logging
import math
from typing import Any
from unittest.mock import patch

import ray
from ray import serve
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica
from ray.serve._private.common import ReplicaState
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from opmill.app import create_app
from opmill.faults import Unavailable
from opmill.logs import configure_logging
from opmill.ray_serve.proxied import BehindProxy
from opmill.settings import Settings
from opmill_ops.errors import Invalid

log = logging.getLogger(__name__)

_NAME = "opmill"
# Ray would queue the rest in its proxy, bodies and all. A replica's own limits answer 429 instead.
_MAX_ONGOING_REQUESTS = 1_000_000
_RAY_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Replica:
    def __init__(self, chosen: dict[str, Any]) -> None:
        settings = Settings(**chosen)
        configure_logging(settings)
        _keep_loopback_node_closed()
        app = create_app(settings)
        self._engine = app.context.engine
        self._proxied = BehindProxy(app, settings, serve.get_replica_context().replica_id.unique_id)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._proxied

    async def drain(self) -> None:
        await self._proxied.drain()

    async def check_health(self) -> None:
        """Ray replaces a replica that fails three checks in a row, which outlasts a restart."""
        if not self._engine.ready:
            raise Unavailable("The engine is not running.")


def _keep_loopback_node_closed() -> None:
    """Ray is about to open a port for this replica on every address, and has no setting for it."""
    node = ray.util.get_node_ip_address()
    if node in ("127.0.0.1", "::1"):
        patch.object(
            ray_replica,
            "add_port_to_grpc_server",
            lambda server, _: add_port_to_grpc_server(server, build_address(node, 0)),
        ).start()


def run_application(settings: Settings, replicas: int, max_cpus: float) -> DeploymentHandle[Any]:
    """Deploy to the cluster that this process has joined, and wait until the replicas are up."""
    url = _start_proxies(settings)
    resources = ray.cluster_resources()
    gpus = 0 if settings.device == "cpu" else resources.get("GPU", 0)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=_NAME,
        ray_actor_options={
            "num_cpus": min(_share(resources.get("CPU", 0), replicas), max_cpus),
            "num_gpus": min(_share(gpus, replicas), 1),
        },
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        max_constructor_retry_count=3,
        logging_config=_RAY_LOGGING,
    )
    # The other settings take their defaults from the machine that a replica lands on.
    names = (settings.model_fields_set | {"models_dir"}) - {"tls_cert", "tls_key"}
    chosen = settings.model_dump(include=names)

    def run(count: int) -> DeploymentHandle[Any]:
        application = deployment.options(num_replicas=count).bind(chosen | {"workers": 1})
        return serve.run(application, name=_NAME)

    try:
        # Ray would wait for ever to place more replicas, while the old ones hold larger shares.
        if 0 < (running := _running_replicas()) < replicas:
            run(running)
        handle = run(replicas)
    except RuntimeError as error:
        raise Unavailable(f"The replicas could not start; the log says why. {error}") from None
    log.info("Serving on %s, with %d replicas over %s", url, replicas, settings.models_dir)
    return handle


def _running_replicas() -> int:
    application = serve.status().applications.get(_NAME)
    deployments = application.deployments.values() if application else ()
    return sum(each.replica_states.get(ReplicaState.RUNNING, 0) for each in deployments)


def _share(units: float, replicas: int) -> float:
    """The most that each replica can reserve. Ray takes whole units, or a part of one."""
    if units >= replicas or not units:
        return units // replicas
    return 1 / math.ceil(replicas / units)


def _start_proxies(settings: Settings) -> str:
    """Returns their URL. Where Serve is running already, they stay as they are."""
    cert = settings.tls_cert and str(settings.tls_cert.absolute())
    key = settings.tls_key and str(settings.tls_key.absolute())
    wanted = HTTPOptions(
        host=settings.host, port=settings.port, ssl_certfile=cert, ssl_keyfile=key or cert
    )
    serve.start(proxy_location="EveryNode", http_options=wanted, logging_config=_RAY_LOGGING)
    client = _get_global_client()
    assert client is not None
    actual = client.http_config
    if cert and not actual.ssl_certfile:
        raise Invalid(
            "Serve already runs on this cluster without TLS, so tls_cert would be ignored."
            " Shut it down first, or end TLS in front of it."
        )
    scheme = "https" if actual.ssl_certfile else "http"
    return f"{scheme}://{build_address(actual.host, actual.port)}"
