"""Configurations as TOML: the defaults with their comments, and values that are safe to show."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import tomli_w

from cri_shim.config import schema
from cri_shim.config.settings import Config

_HIDDEN = "HIDDEN"
_SECRET_NAME = r"[\w.-]*(?:pass(?:word|wd|phrase)|secret|token|credential|api[-_]?key|auth)[\w.-]*"


def format_default_config() -> str:
    """Return a commented TOML file that sets every key to its default."""
    return "\n".join(itertools.chain(*map(_format_table, schema.list_tables()))).strip() + "\n"


def format_effective_config(config: Config) -> str:
    """Return `config` as TOML, with secrets hidden."""
    return tomli_w.dumps(_hide_secrets(schema.convert_to_builtins(config)))


def format_assignment(name: str, value: object) -> str:
    """Return the TOML assignment of `value` to `name`, on one line."""
    text = tomli_w.dumps({name: value}, indent=0)
    return text.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ").strip()


def _format_table(table: schema.TableSchema) -> Iterator[str]:
    comment_prefix = "# " * table.is_repeatable
    yield from _format_comment(table.description)
    yield comment_prefix + table.header
    for key in table.keys:
        choices = f" Choices: {', '.join(key.choices)}." if key.choices else ""
        yield from _format_comment(key.description + choices + " Required." * key.is_required)
        if key.default in (None, {}):  # an empty table, once written, cannot be added to
            yield f"# {key.name} ="
        else:
            yield comment_prefix + format_assignment(key.name, key.default)
        yield ""


def _format_comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="## ", subsequent_indent="## ")


def _hide_secrets(value: Any, previous: object = None) -> Any:
    """Return `value` without None, which TOML lacks, and without secrets in URLs or commands.

    `previous` is the preceding list item, which may be a flag such as --token.
    """
    if isinstance(value, dict):
        return {name: _hide_secrets(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [
            _hide_secrets(item, previous_item)
            for previous_item, item in itertools.pairwise([None, *value])
        ]
    if not isinstance(value, str):
        return value
    if re.fullmatch(f"(?i)-{_SECRET_NAME}", str(previous)):
        return _HIDDEN
    value = re.sub(r"://[^/]*@", f"://{_HIDDEN}@", value)
    return re.sub(rf"(?is)\b({_SECRET_NAME}(?:=|: )).*", rf"\1{_HIDDEN}", value)
