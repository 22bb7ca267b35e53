"""``raycompile cache``."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from raycompile import settings
from raycompile.errors import RaycompileError
from raycompile.jobs.store_spec import KINDS, Name
from raycompile.store import notes, transfer
from raycompile.store.files import ServiceError
from raycompile.store.notes import GraphNote
from raycompile.store.store import Store, StoreError, describe_cap
from raycompile.system.redaction import printable, redact

_store_option = click.option("--store", help="A folder or an fsspec URL. By default, the `store` setting.")
_job_option = click.option("--job", help="Only what the job with this TORCH_COMPILE_JOB_ID has used.")


@contextlib.contextmanager
def _opened(location: str | None, **more: object) -> Iterator[tuple[Store, settings.Settings]]:
    try:
        chosen = settings.resolve({"store": location, **more})
        location = chosen.store
        yield Store(location), chosen
    except (click.ClickException, click.Abort):
        raise
    except Exception as error:  # A folder can fail with any OSError, and an export in more ways.
        message = str(error) if isinstance(error, RaycompileError) else f"{type(error).__name__}: {error}"
        if isinstance(error, ServiceError) or not isinstance(error, RaycompileError):
            message += f" (store: {redact(location or 'the default')})"
        raise click.ClickException(message) from None


@click.group()
def cache() -> None:
    """Look after the store. For a folder, run these on the head node."""


@cache.command()
@_store_option
def info(store: str | None) -> None:
    """Show what the store holds, and its size cap."""
    with _opened(store) as (opened, _):
        click.echo(f"Store: {opened.location}")
        for kind, size in opened.sizes().items():
            click.echo(f"{kind:8} {size['entries']:9,} entries {size['bytes'] / 1e6:10,.1f} MB")
        click.echo(f"Cap: {describe_cap(opened.cap())}")


@cache.command()
@_store_option
@click.argument("kinds", nargs=-1, type=click.Choice(KINDS, case_sensitive=False))
@click.option("--function", help="Only graphs whose function's name holds this text, in any case.")
@click.option("--namespace", help="The same, for the namespace.")
@click.option("--torch", help="The same, for torch's version.")
@click.option("--gpu", help="The same, for the GPU's model.")
@_job_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def ls(
    store: str | None, kinds: tuple[str, ...], job: str | None, as_json: bool, **texts: str | None
) -> None:
    """List all entries but notes, or those of the given kinds, the most recently used first."""
    with _opened(store) as (opened, _):
        listed = list(dict.fromkeys(kinds or (it for it in KINDS if it != notes.KIND)))
        found = sorted(opened.entries(listed), key=lambda it: -it[1].used_at)
        of_graphs, of_job = notes.of_graphs(opened) if "graphs" in listed else {}, _entries_of(opened, job)
    now, rows = time.time(), list[dict[str, Any]]()
    for name, file in found:
        note = of_graphs.get(name.key, GraphNote())._asdict()
        fits = all(it.strip().lower() in note[field].lower() for field, it in texts.items() if it)
        if fits and (of_job is None or name in of_job):
            age_s = max(0, round(now - file.used_at))
            rows.append({"kind": name.kind, "key": name.key, "bytes": file.size, "age_s": age_s, **note})
    if as_json:
        click.echo(json.dumps({"location": opened.location, "entries": rows}))
        return
    click.echo(f"{'Kind':8} {'Key':16} {'Bytes':>13} {'Age':>7}  Function, namespace, torch and GPU")
    for it in rows:
        about = printable(", ".join(filter(None, map(it.get, GraphNote._fields))))
        click.echo(
            f"{it['kind']:8} {it['key'][:16]} {it['bytes']:13,} {_age(it['age_s']):>7}  {about}".rstrip()
        )


def _entries_of(store: Store, job: str | None) -> set[Name] | None:
    if job is None:
        return None
    if job not in (jobs := notes.of_jobs(store)):
        known = (
            f"It has {', '.join(map(repr, sorted(jobs)))}."
            if jobs
            else "Set TORCH_COMPILE_JOB_ID for its run."
        )
        raise StoreError(f"The store at {store.location} has no job {job!r}. {known}")
    return jobs[job] | {Name(notes.KIND, it.key) for it in jobs[job] if it.kind == "graphs"}


def _age(seconds: int) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds // size} {unit}" for unit, size in units if seconds >= size), f"{seconds} s")


@cache.command()
@_store_option
@click.option("--repair", is_flag=True, help="Remove the damaged entries.")
def verify(store: str | None, repair: bool) -> None:
    """Check every entry. Exits with 1 if damaged ones remain."""
    damaged: list[Name] = []
    with _opened(store) as (opened, _):
        opened.check_is_there()
        sound = sum(1 for _ in transfer.sound_entries(opened, damaged))
        for name in damaged:
            click.echo(f"{'Removed' if repair else 'Damaged'}: {name.kind}/{name.key}")
            if repair:
                opened.remove(name)
    click.echo(f"{sound:,} sound, {len(damaged):,} damaged")
    raise SystemExit(int(bool(damaged) and not repair))


@cache.command()
@_store_option
@click.argument("gb")
def cap(store: str | None, gb: str) -> None:
    """Set the store's size cap to GB gigabytes, or to inf, for all who use it."""
    if not gb.strip():
        raise click.BadParameter("It is empty.", param_hint="GB")
    with _opened(store, store_max_gb=gb) as (opened, chosen):
        assert chosen.store_max_bytes is not None
        opened.set_cap(chosen.store_max_bytes)
        click.echo(f"Cap: {describe_cap(opened.cap())}")


@cache.command()
@_store_option
@click.option("--max-gb", help="Prune to this size instead, once. The store's cap stays as it is.")
def prune(store: str | None, max_gb: str | None) -> None:
    """Remove the least recently used entries, down to the store's size cap."""
    with _opened(store, store_max_gb=max_gb) as (opened, chosen):
        asked = chosen.store_max_bytes
        max_bytes = asked if (max_gb or "").strip() else opened.cap(asked, may_write=True)
        click.echo(
            f"Removed {opened.prune(opened.settle_cap() if max_bytes is None else max_bytes):,} entries"
        )


@cache.command()
@_store_option
@click.argument("kinds", nargs=-1, type=click.Choice(KINDS, case_sensitive=False))
def clear(store: str | None, kinds: tuple[str, ...]) -> None:
    """Remove all entries, or those of the given kinds."""
    with _opened(store) as (opened, _):
        names = [name for name, _ in opened.entries(kinds or KINDS)]
        for name in names:
            opened.remove(name)
    click.echo(f"Removed {len(names):,} entries")


@cache.command()
@_store_option
@_job_option
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(store: str | None, job: str | None, file: Path) -> None:
    """Write the whole store to FILE, or one job's entries."""
    damaged: list[Name] = []
    with _opened(store) as (opened, _):
        opened.check_is_there()
        if (only := _entries_of(opened, job)) is not None:
            lost = {it for it in only if it.kind != notes.KIND and opened.get(it, may_write=False) is None}
            if lost:
                click.echo(f"{len(lost):,} entries that this job has used are gone or damaged", err=True)
        count = transfer.export(opened, file, damaged, only)
    click.echo(
        f"Exported {count:,} entries" + (f", and left out {len(damaged):,} damaged" if damaged else "")
    )


@cache.command("import")
@_store_option
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def import_(store: str | None, file: Path) -> None:
    """Add the entries of an exported FILE. They are code: import only files that you trust."""
    with _opened(store) as (opened, _):
        click.echo(f"Imported {transfer.import_into(opened, file):,} entries")
