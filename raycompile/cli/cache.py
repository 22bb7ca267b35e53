"""``raycompile cache``."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from raycompile import settings
from raycompile.errors import RaycompileError
from raycompile.jobs.store_spec import KINDS, Name
from raycompile.store import transfer
from raycompile.store.files import ServiceError
from raycompile.store.store import Store, describe_cap
from raycompile.system.redaction import redact

_store_option = click.option("--store", help="A folder or an fsspec URL. By default, the `store` setting.")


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
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def ls(store: str | None, kinds: tuple[str, ...], as_json: bool) -> None:
    """List all entries, or those of the given kinds, the most recently used first."""
    with _opened(store) as (opened, _):
        found = sorted(opened.entries(list(dict.fromkeys(kinds or KINDS))), key=lambda it: -it[1].used_at)
    now = time.time()
    rows = [(name.kind, name.key, file.size, max(0, round(now - file.used_at))) for name, file in found]
    if as_json:
        entries = [dict(zip(("kind", "key", "bytes", "age_s"), row, strict=True)) for row in rows]
        click.echo(json.dumps({"location": opened.location, "entries": entries}))
        return
    click.echo(f"{'Kind':8} {'Key':16} {'Bytes':>13} {'Age':>7}")
    for kind, key, size, age_s in rows:
        click.echo(f"{kind:8} {key[:16]} {size:13,} {_age(age_s):>7}")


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
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(store: str | None, file: Path) -> None:
    """Write the whole store to FILE."""
    damaged: list[Name] = []
    with _opened(store) as (opened, _):
        count = transfer.export(opened, file, damaged)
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
