"""What several commands take."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from opmill.client import Client

DeviceChoice = Literal["auto", "gpu", "cpu"]

Url = Annotated[
    str | None, typer.Option(help="The server. By default OPMILL_URL, or http://127.0.0.1:8000.")
]
ApiKey = Annotated[str | None, typer.Option(help="The server's key. By default OPMILL_API_KEY.")]
Device = Annotated[DeviceChoice | None, typer.Option(help="Where to run.")]
Version = Annotated[int | None, typer.Option(help="One version of the model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")]


def connect(url: str | None, api_key: str | None, retries: int = 3) -> "Client":
    from opmill.client import Client

    return Client(url, api_key=api_key, retries=retries)
