"""Commands that run a model on the server: `run` and `bench`."""

from pathlib import Path
from typing import Annotated

import typer

from opmill.cli.options import ApiKey, AsJson, Device, Url, Version, connect
from opmill.cli.text import print_json

Model = Annotated[str, typer.Argument(help="A stored model's name, or a pipeline's .json file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="A .npy, .npz or JSON file, `-` for stdin, NAME=FILE, or NAME=[1,2]."),
]


def run(
    model: Model,
    inputs: Inputs = None,
    save: Annotated[
        Path | None, typer.Option("--save", "-o", help="Write the outputs to .npy, .npz or .json.")
    ] = None,
    output: Annotated[
        list[str] | None, typer.Option(help="An output to ask for. It may be repeated.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes random ops repeatable.")] = None,
    version: Version = None,
    device: Device = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Run a model or a pipeline on inputs from files."""
    from opmill.cli import outputs
    from opmill.cli.inputs import read_task

    if save:
        outputs.check_target(save)
    with connect(url, api_key) as client:
        task = read_task(client, model, version, inputs or ())
        result = task.run(client, outputs=output or None, seed=seed, device=device)
    if save:
        outputs.save(result, save)
    if as_json:
        typer.echo(outputs.as_json(result))
    else:
        outputs.show(result, with_values=save is None)


def bench(
    model: Model,
    inputs: Inputs = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(help="NAME=LENGTH for a named dimension of made-up inputs, as in batch=8."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 5,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", min=1, max=100, help="Requests at once.")
    ] = 1,
    version: Version = None,
    device: Device = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Time a model: latency percentiles and time by op. With no inputs, it makes some up."""
    from opmill.cli import bench as timing
    from opmill.cli.inputs import make_up_inputs, read_task

    if dim and inputs:
        raise typer.BadParameter("It is for made-up inputs, so give no others.", param_hint="--dim")
    # A retry's pause would pass for latency.
    with connect(url, api_key, retries=0) as client:
        task = read_task(client, model, version, inputs or ())
        if not task.inputs:
            task.inputs |= make_up_inputs(task.ports, dim or ())
        report = timing.measure(client, task, device, seconds, concurrency)
    (print_json if as_json else timing.show)(report)
