"""``raycompile doctor``."""

import dataclasses
import json

import click

from raycompile.cli.checks import examine
from raycompile.cli.options import address_option, json_option


@click.command()
@address_option
@json_option
def doctor(address: str | None, as_json: bool) -> None:
    """Check the connection, the store and each node, by building real kernels there.

    Exits with 1 if anything is wrong.
    """
    from rich.console import Console

    from raycompile.report.terminal import text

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
