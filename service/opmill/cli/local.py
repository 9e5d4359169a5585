"""Commands that use this machine's own device."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opmill.cli.options import Device
from opmill.cli.text import plain

if TYPE_CHECKING:
    from opmill.settings import Settings

Host = Annotated[str | None, typer.Option(help="By default loopback. Any other needs a key.")]
Port = Annotated[int | None, typer.Option(help="By default 8000.")]
ModelsDir = Annotated[Path | None, typer.Option(help="The model store, or a Triton repository.")]
Key = Annotated[str | None, typer.Option(help="The key that clients must send.")]


def serve(
    model_files: Annotated[
        list[Path] | None,
        typer.Argument(exists=True, dir_okay=False, help="ONNX files to store first."),
    ] = None,
    host: Host = None,
    port: Port = None,
    models_dir: ModelsDir = None,
    device: Device = None,
    api_key: Key = None,
    workers: Annotated[int | None, typer.Option(help="Front ends for the one engine.")] = None,
) -> None:
    """Start the service. Every setting is also an OPMILL_* environment variable."""
    settings = read_settings(
        host=host, port=port, models_dir=models_dir, device=device, api_key=api_key, workers=workers
    )
    from opmill.serve import serve as run_service

    run_service(settings, model_files or ())


def doctor(
    device: Device = None,
    only: Annotated[str, typer.Option(help="Only the cases with this in their name.")] = "",
) -> None:
    """Check this machine with ONNX's conformance suite. It needs no server."""
    from opmill.cli.doctor import examine

    if not examine(read_settings(device=device), only):
        raise typer.Exit(1)


def read_settings(**options: Any) -> "Settings":
    from pydantic import ValidationError

    from opmill.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            line = ": ".join(["Error", *map(str, problem["loc"][:1]), message])
            typer.echo(plain(line), err=True)
        raise typer.Exit(2) from None
