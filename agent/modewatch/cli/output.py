"""Machine-readable output, shared by the commands."""

import sys

import click
import msgspec

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


def print_json(value: object) -> None:
    """One line of JSON. NaN and infinity become null."""
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
