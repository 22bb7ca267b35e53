"""``raycompile doctor`` and ``raycompile status``."""

import contextlib
import dataclasses
import json
from typing import Any

import click

from raycompile import settings
from raycompile.errors import RaycompileError
from raycompile.jobs.protocol import Survey, TakeStock
from raycompile.operate.advice import cure
from raycompile.operate.doctor import examine
from raycompile.operate.visit import Visit

_address_option = click.option("--address", help="The cluster. By default, the one that a compile would use.")
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@_address_option
@_json_option
def doctor(address: str | None, as_json: bool) -> None:
    """Check the connection, the store and each node, by building real kernels there.

    Exits with 1 if anything is wrong.
    """
    from rich.console import Console

    from raycompile.terminal import text

    console, findings = Console(soft_wrap=True), []
    for finding in examine(address):
        findings.append(finding)
        if not as_json:
            mark = text("ok  ", "green") if finding.is_ok else text("FAIL", "bold red")
            fix = f"\n     Fix: {finding.fix}" if finding.fix else ""
            console.print(mark, text(f"{finding.subject}: {finding.detail}{fix}"))
    is_ok = all(finding.is_ok for finding in findings)
    if as_json:
        click.echo(
            json.dumps({"is_ok": is_ok, "findings": list(map(dataclasses.asdict, findings))}, indent=2)
        )
    raise SystemExit(int(not is_ok))


@click.command()
@_address_option
@_json_option
def status(address: str | None, as_json: bool) -> None:
    """Show the cluster's nodes, actors, queue, clients and store.

    Exits with 1 if the cluster or the store cannot be reached.
    """
    try:
        chosen = settings.resolve({"address": address})
        with contextlib.closing(Visit(chosen.address, may_start=False)) as visit:
            found = visit.ask(Survey())
            found["store"] = (spec := chosen.store_spec()) and visit.ask(TakeStock(spec, with_a_write=False))
    except RaycompileError as error:
        if as_json:
            click.echo(json.dumps({"error": str(error)}))
        advice = "" if isinstance(error, ValueError) else f"\n{cure(str(error))}"
        raise click.ClickException(f"{error}{advice}") from None
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        _show(found)
    raise SystemExit(int("error" in (found["store"] or {})))


def _show(found: dict[str, Any]) -> None:
    from rich.console import Console

    from raycompile.terminal import table, text

    def rows(part: str, *fields: str) -> list[list[object]]:
        return [[row[field] for field in fields] for row in found[part]]

    console, store = Console(), found["store"] or {"error": "store_mode is off."}
    kind = "Private instance" if found["is_private"] else "Cluster"
    console.print(text(f"{kind} at {found['address']}, Ray {found['ray']}", "bold"))
    nodes = rows("nodes", "host", "address", "cpus", "gpus", "tuning_gpus")
    table(console, "Nodes", ("Host", "Address", "#CPUs", "#GPUs", "#For tuning"), nodes)
    table(console, "Actors", ("Name", "Host", "State"), rows("actors", "name", "host", "state"))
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
