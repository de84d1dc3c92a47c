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
    folder that transformers loads, unless PATH ends in .safetensors. PATH is new, or an earlier export.
    A run that has a request left to serve is refused.

    \b
    mpiunlearn export runs/demo --to model.safetensors
    """
    from mpiunlearn.data.names import client_number
    from mpiunlearn.results.export import export_model

    names, clients = folder.manifest["data"]["client_names"], folder.manifest["clients"]
    number = None if client is None else client_number(names, clients, client, "--client")
    for warning in export_model(folder, number, target):
        click.echo(f"warning: {warning}", err=True)
    click.echo(f"Wrote {target}")


COMMANDS = [export]
