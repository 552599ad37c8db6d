"""Looking up what a user's script has registered. A name never leads to an import."""

from collections.abc import Mapping
from typing import TypeVar

from megatron_lite.runtime.errors import UserError, suggest

Entry = TypeVar("Entry")


def registered(table: Mapping[str, Entry], table_name: str, flag: str, name: str) -> Entry:
    if name not in table:
        raise UserError(
            f"{flag} {name} is not registered.{suggest(name, table)} Run this command through the "
            f"script that adds it to megatron_lite.{table_name}: see docs/extending.md."
        )
    return table[name]
