"""``raycompile report``."""

import dataclasses
import json
from pathlib import Path

import click

from raycompile import settings
from raycompile.errors import RaycompileError
from raycompile.report import ranks, read_recording

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("path", required=False, type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("--html", type=_OUTPUT, help="Also write a self-contained page to this file.")
@click.option("--trace", type=_OUTPUT, help="Also write a trace that Perfetto opens to this file.")
def report(path: Path | None, as_json: bool, html: Path | None, trace: Path | None) -> None:
    """Show where the time of a recorded compile went.

    PATH is a recording, or a folder whose newest job is taken. By default, that of the `record` setting.
    """
    from rich.console import Console

    from raycompile.report import views

    try:
        location = path or Path(settings.resolve().record or settings.default_record_folder())
        files = read_recording.find(location.expanduser())
        found = ranks.combine([read_recording.read(it) for it in ranks.of_newest_job(files)])
        for output in filter(None, (html, trace)):
            if output.expanduser().resolve() in [it.resolve() for it in files]:
                raise click.ClickException(f"{output} is a recording. Name another file to write.")
        if html:
            html.expanduser().write_text(views.page(found), encoding="utf-8", errors="replace")
        if trace:
            trace.expanduser().write_text(json.dumps(views.trace(found)))
    except (RaycompileError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if len(files) > (len(found.ranks) or 1):
        with_peers = ", with the other ranks of its job" * bool(found.ranks)
        click.echo(f"The newest of {len(files)} recordings{with_peers}: {files[0]}", err=True)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        views.show(found, Console())
