"""The commands that take a model out of its run. Each imports what it needs, so that `--help` is quick."""

from pathlib import Path

import click

from mpiunlearn.store.folder import RunFolder


@click.command()
@click.argument("folder", metavar="DIR", type=RunFolder)
@click.option("--to", "target", required=True, type=Path, metavar="PATH", help="The file or folder to write.")
@click.option("--client", metavar="NAME", help="This client's model, not the average one.")
def export(folder: RunFolder, target: Path, client: str | None) -> None:
    """Write a run's model, for use elsewhere.

    The file is safetensors, with the preprocessing and the class names in its metadata. A pretrained model becomes a
    folder that transformers loads, unless PATH ends in .safetensors.

    \b
    mpiunlearn export runs/demo --to model.safetensors
    """
    from mpiunlearn.data.names import client_number
    from mpiunlearn.results.export import export_model
    from mpiunlearn.store.status import read_status

    names, clients = folder.manifest["data"]["client_names"], folder.manifest["clients"]
    number = None if client is None else client_number(names, clients, client, "--client")
    export_model(folder, number, target.expanduser())
    for request in read_status(folder).requests:
        if request.outcome != "served":
            click.echo(f"warning: this model has not forgotten {request.in_words}", err=True)
    click.echo(f"Wrote {target}")


COMMANDS = [export]
