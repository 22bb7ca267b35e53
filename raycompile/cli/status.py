"""``raycompile status``."""

import contextlib
import json
from collections.abc import Mapping, Sequence

import click

from raycompile import settings
from raycompile.cli.connection import CommandConnection
from raycompile.cli.fixes import fix_for
from raycompile.cli.options import address_option, json_option
from raycompile.errors import RaycompileError
from raycompile.jobs.questions import ClusterDescription, DescribeCluster, StoreDescription, StoreInfo


@click.command()
@address_option
@json_option
def status(address: str | None, as_json: bool) -> None:
    """Show the cluster's nodes, actors, queue, clients and store.

    Exits with 1 if the cluster or the store cannot be reached.
    """
    try:
        chosen = settings.resolve({"address": address})
        with contextlib.closing(CommandConnection(chosen.cluster, may_start=False)) as cluster:
            found = cluster.ask(DescribeCluster())
            store = (
                cluster.ask(StoreInfo(spec, with_a_write=False)) if (spec := chosen.store_spec()) else None
            )
    except RaycompileError as error:
        if as_json:
            click.echo(json.dumps({"error": str(error)}))
        advice = "" if isinstance(error, ValueError) else f"\n{fix_for(str(error))}"
        raise click.ClickException(f"{error}{advice}") from None
    if as_json:
        click.echo(json.dumps({**found, "store": store}, indent=2))
    else:
        _show(found, store or {"error": "store_mode is off."})
    raise SystemExit(int("error" in (store or {})))


def _show(found: ClusterDescription, store: StoreDescription) -> None:
    from rich.console import Console

    from raycompile.report.terminal import table, text

    def rows(part: Sequence[Mapping[str, object]], *fields: str) -> list[list[object]]:
        return [[row[field] for field in fields] for row in part]

    console = Console()
    kind = "Private instance" if found["is_private"] else "Cluster"
    console.print(text(f"{kind} at {found['address']}, Ray {found['ray']}", "bold"))
    nodes = rows(found["nodes"], "host", "address", "cpus", "gpus", "tuning_gpus")
    table(console, "Nodes", ("Host", "Address", "#CPUs", "#GPUs", "#For tuning"), nodes)
    table(console, "Actors", ("Name", "Host", "State"), rows(found["actors"], "name", "host", "state"))
    table(console, "Queue", ("Jobs", "#Count"), list(found["queue"].items()))
    clients = [
        (
            it["name"],
            it["open_jobs"],
            *(it["counts"].get(name, 0) for name in ("compiled_remote", "cache_hits", "compiled_local")),
        )
        for it in found["clients"]
    ]
    table(console, "Clients", ("Process", "#Open jobs", "#Built", "#Cached", "#Built there"), clients)
    kinds = [
        (kind, it["entries"], f"{it['bytes'] / 1e6:,.1f}") for kind, it in store.get("kinds", {}).items()
    ]
    table(
        console,
        f"Store {store.get('location', '')}",
        ("Kind", "#Entries", "#MB"),
        kinds,
        store.get("error", ""),
    )
