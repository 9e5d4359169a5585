"""Commands for the server's store: `push`, `check` and `models`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from opmill.cli.options import ApiKey, AsJson, Url, Version, connect
from opmill.cli.text import plain, print_json, print_table, progress_bar, say, shape_text, size_text
from opmill_ops.errors import Unsupported

Name = Annotated[str, typer.Argument(help="The model's name.")]

app = typer.Typer(help="List, describe and delete stored models.")


def push(
    file: Annotated[Path, typer.Argument(help="An ONNX file, or a pipeline to save as JSON.")],
    name: Annotated[str | None, typer.Argument(help="By default the file's.")] = None,
    precision: Annotated[
        Literal["float16", "bfloat16", "int8", "int4"] | None,
        typer.Option(help="Compute in a half type, or keep weights in 8 or 4 bits."),
    ] = None,
    pad: Annotated[str | None, typer.Option(help="A named dimension to pad into buckets.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Store a model with its external data, as a new version."""
    from opmill.onnx_files import model_name

    name = name or model_name(file)
    try:
        with connect(url, api_key) as client, _upload_bar(file) as progress:
            model = client.push(name, file, precision=precision, pad=pad, progress=progress)
    except Unsupported as error:
        _print_problems(error.fields["problems"])
        raise Unsupported(f"opmill can't run these nodes, so {file} was not stored.") from None
    (print_json if as_json else _print_model)(model)


def check(
    file: Annotated[Path, typer.Argument(help="An ONNX file.")],
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """List the nodes of an ONNX file that can't run. It stores nothing."""
    with connect(url, api_key) as client, _upload_bar(file) as progress:
        verdict = client.check(file, progress=progress)
    if as_json:
        print_json(verdict)
    elif verdict["supported"]:
        say(f"{file} is supported.")
    else:
        _print_problems(verdict["problems"])
    if not verdict["supported"]:
        raise typer.Exit(1)


@app.callback(invoke_without_command=True)
def _models(
    context: typer.Context, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None
) -> None:
    if context.invoked_subcommand is None:
        list_models(as_json, url, api_key)
    else:
        # Options may come before the subcommand too.
        given = {"as_json": as_json, "url": url, "api_key": api_key}
        context.default_map = {context.invoked_subcommand: given}


@app.command("list")
def list_models(as_json: AsJson = False, url: Url = None, api_key: ApiKey = None) -> None:
    """List the models. This is the default."""
    with connect(url, api_key) as client:
        models = client.models()
    if as_json:
        print_json(models)
    elif models:
        print_table(("name", "versions", "size", "state"), map(_summary, models))
    else:
        say("The server has no models. Store one with `opmill push FILE`.")


@app.command()
def describe(
    name: Name,
    version: Version = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show a model's inputs, outputs and ops."""
    with connect(url, api_key) as client:
        (print_json if as_json else _print_model)(client.describe(name, version))


@app.command()
def delete(name: Name, version: Version = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Delete every version of a model, or one."""
    with connect(url, api_key) as client:
        client.delete(name, version)
    say(f"Deleted {name}." if version is None else f"Deleted version {version} of {name}.")


@contextmanager
def _upload_bar(file: Path) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    def advance(sent: int, total: int) -> None:
        doing = "Sending" if sent < total else "The server is loading"
        bar.update(task, completed=sent, total=total, description=f"{doing} {plain(file.name)}")

    with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task(f"Reading {plain(file.name)}", total=None)
        yield advance


def _summary(model: dict[str, Any]) -> tuple[str, ...]:
    state = f"failed: {model['error']}" if "error" in model else model["state"]
    versions = ", ".join(map(str, model["versions"]))
    return model["name"], versions, size_text(model["size_bytes"]), state


def _print_problems(problems: list[dict[str, Any]]) -> None:
    columns = ("node", "op", "reason")
    print_table(columns, ([problem.get(key, "") for key in columns] for problem in problems))


def _print_model(model: dict[str, Any]) -> None:
    say(f"{model['name']}, version {model['version']} ({model['kind']})")
    say()
    rows = [
        (role, port["name"], _type_text(port), shape_text(port["shape"]))
        for role in ("input", "output")
        for port in model[f"{role}s"]
    ]
    print_table(("", "name", "dtype", "shape"), rows)
    say()
    for key in ("versions", "needs", "ops", "fused", "off_gpu", "precision", "pad"):
        if facts := model.get(key):
            items = (
                [f"{k} {v}" for k, v in facts.items()] if isinstance(facts, dict) else list(facts)
            )
            say(f"{key}: {', '.join(map(str, items))}")


def _type_text(port: dict[str, Any]) -> str:
    kind = "sequence of " * (port["kind"] == "sequence")
    return f"{'optional ' * port['optional']}{kind}{port['dtype'] or 'any'}"
