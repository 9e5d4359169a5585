"""The command that serves replicas on Ray."""

from typing import Annotated

import typer

from opmill.cli.local import Host, Key, ModelsDir, Port, read_settings
from opmill.cli.options import Device


def ray(
    replicas: Annotated[int, typer.Option(min=1, help="Each has an engine of its own.")] = 2,
    address: Annotated[
        str | None,
        typer.Option(help="A running cluster, or `auto`. By default, start one on this machine."),
    ] = None,
    host: Host = None,
    port: Port = None,
    models_dir: ModelsDir = None,
    device: Device = None,
    api_key: Key = None,
) -> None:
    """Serve replicas on Ray, over one shared store."""
    settings = read_settings(
        host=host, port=port, models_dir=models_dir, device=device, api_key=api_key
    )
    from opmill.ray_serve.cluster import deploy

    deploy(settings, replicas, address)
