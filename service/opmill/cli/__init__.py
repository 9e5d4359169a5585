"""The `opmill` command. Its modules load what is slow only as a command runs, not for `--help`."""

import sys

import typer

from opmill.cli import local, models, replicas, runs
from opmill.cli.text import plain
from opmill_ops.errors import OpmillError

app = typer.Typer(
    help="Run tensor pipelines and ONNX models on MLX, over HTTP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (local.serve, models.push, models.check, runs.run, runs.bench, local.doctor):
    app.command()(_command)
app.command()(replicas.ray)
app.add_typer(models.app, name="models")


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="opmill")
    except OpmillError as error:
        _fail(error.detail)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))


def _fail(message: str) -> None:
    typer.echo(f"Error: {plain(message)}", err=True)
    sys.exit(1)
