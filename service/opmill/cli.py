"""The `opmill` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from opmill.settings import Settings
from opmill_ops.errors import OpmillError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _setting(name: str) -> Any:
    return typer.Option(help=Settings.model_fields[name].description, show_default=False)


@app.callback()
def _root() -> None:
    """Run tensor pipelines and ONNX models on MLX, over HTTP."""


@app.command()
def serve(
    model_files: Annotated[
        list[Path] | None,
        typer.Argument(exists=True, dir_okay=False, help="ONNX files to store first."),
    ] = None,
    host: Annotated[str | None, _setting("host")] = None,
    port: Annotated[int | None, _setting("port")] = None,
    models_dir: Annotated[Path | None, _setting("models_dir")] = None,
    device: Annotated[str | None, _setting("device")] = None,
    api_key: Annotated[str | None, _setting("api_key")] = None,
    workers: Annotated[int | None, _setting("workers")] = None,
) -> None:
    """Start the service. Every setting is also an OPMILL_* environment variable."""
    from opmill.serve import serve as run_service

    options: dict[str, Any] = {
        "host": host,
        "port": port,
        "models_dir": models_dir,
        "device": device,
        "api_key": api_key,
        "workers": workers,
    }
    try:
        settings = Settings(**{name: value for name, value in options.items() if value is not None})
        run_service(settings, model_files or ())
    except ValidationError as error:
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            typer.echo(": ".join([*map(str, problem["loc"][:1]), message]), err=True)
        raise typer.Exit(2) from None
    except OpmillError as error:
        typer.echo(error.detail, err=True)
        raise typer.Exit(1) from None


def main() -> None:
    app(prog_name="opmill")
