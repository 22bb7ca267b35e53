"""Options that several commands share."""

import click

address_option = click.option("--address", help="The cluster. By default, the one that a compile would use.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
