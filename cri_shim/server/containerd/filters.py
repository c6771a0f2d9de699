"""containerd's filter syntax, such as `labels."app.kind"==web,image~=nginx`.

An object matches a list of filters if it matches all selectors of any one of them.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

lazy import re2

from cri_shim.errors import InvalidRequest

type FieldPath = tuple[str, ...]
type FieldGetter = Callable[[FieldPath], str | None]
"""Returns the value at a path in one object, or None if the object has no such field."""

_ESCAPE = r"\\(?:[abfnrtv\\]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
_QUOTED, _SLASH_QUOTED, _BAR_QUOTED = (
    rf"[{quote}](?:[^{quote}\\\n]|\\[{quote}]|{_ESCAPE})*+[{quote}]" for quote in '"/|'
)
_FIELD = re.compile(rf"\s*(?:(?P<quoted>{_QUOTED})|(?P<plain>[A-Za-z0-9_]+))")
_OPERATOR = re.compile(r"\s*(==|!=|~=)(?![=!~])")
_PLAIN_VALUE = r"""(?P<plain>[^\s,."/|=!~][^\s,]*)"""
_VALUE = re.compile(rf"\s*(?:(?P<quoted>{_QUOTED})|{_PLAIN_VALUE})")
_PATTERN = re.compile(rf"\s*(?:(?P<quoted>{_QUOTED}|{_SLASH_QUOTED}|{_BAR_QUOTED})|{_PLAIN_VALUE})")
_ANY_ESCAPE = re.compile(rf"{_ESCAPE}|\\(?P<quote>.)")


class Selector(NamedTuple):
    """One condition on the field at `path`. Without an `operator`, the field must be present."""

    path: FieldPath
    operator: str = ""
    value: str = ""
    search: Callable[[str], object] | None = None

    def matches_value(self, actual: str | None) -> bool:
        """Whether the field's `actual` value satisfies the condition."""
        if self.operator == "==":
            return actual == self.value
        if self.operator == "!=":
            return (actual or "") != self.value
        if self.search:
            return self.search(actual or "") is not None
        return actual is not None


class FilterSet:
    """The parsed `filters` of a request. Raises InvalidRequest if one is malformed."""

    def __init__(self, filters: Iterable[str]) -> None:
        self._filters = [parse_filter(text) for text in filters] or [[]]
        self.matches_all = not all(self._filters)

    def matches_object(self, get_field: FieldGetter) -> bool:
        """Whether the object whose fields `get_field` returns matches."""
        return self.matches_all or any(
            all(selector.matches_value(get_field(selector.path)) for selector in selectors)
            for selectors in self._filters
        )

    def list_required_values(self, field: str) -> list[str] | None:
        """Return the only values of `field` that can match, or None if any can."""
        values = []
        for selectors in self._filters:
            required = [item.value for item in selectors if item[:2] == ((field,), "==")]
            if not required:
                return None
            values.append(required[0])
        return list(dict.fromkeys(values))


def get_field_value(fields: Mapping[str, object], path: FieldPath) -> str | None:
    """Return the value at `path` in `fields`, whose values are strings or mappings of strings.

    As in containerd, the rest of `path` is joined to one key, and an empty field is absent.
    """
    value = fields.get(path[0])
    if isinstance(value, Mapping):
        return value.get(".".join(path[1:]))
    return value if isinstance(value, str) and value else None


def parse_filter(text: str) -> list[Selector]:
    """Return the selectors of `text`. Raise InvalidRequest if it is malformed."""
    parser = _FilterParser(text)
    selectors = [parser.parse_selector()] if text else []
    while parser.skip_character(","):
        selectors.append(parser.parse_selector())
    if parser.offset < len(text):
        raise parser.create_error("an operator (==, != or ~=), a comma or the end")
    return selectors


class _FilterParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self.offset = 0

    def parse_selector(self) -> Selector:
        path = [self._parse_string(_FIELD, "a field name")]
        while self.skip_character("."):
            path.append(self._parse_string(_FIELD, "a field name"))
        if not (operator := _OPERATOR.match(self._text, self.offset)):
            return Selector(tuple(path))
        self.offset = operator.end()
        if operator[1] != "~=":
            return Selector(tuple(path), operator[1], self._parse_string(_VALUE, "a value"))
        value = self._parse_string(_PATTERN, "a regular expression")
        # RE2 has Go's syntax. Unlike `re`, it never backtracks, which would block the event loop.
        options = re2.Options()
        options.log_errors = False
        try:
            return Selector(tuple(path), operator[1], value, re2.compile(value, options).search)
        except (re2.error, UnicodeEncodeError) as error:
            self.offset = operator.end()
            raise self.create_error(f"a valid regular expression ({error})") from None

    def skip_character(self, character: str) -> bool:
        is_next = self._text.startswith(character, self.offset)
        self.offset += is_next
        return is_next

    def create_error(self, expected: str) -> InvalidRequest:
        return InvalidRequest(
            f"invalid filter {self._text[:400]!r}: expected {expected} at offset {self.offset}"
        )

    def _parse_string(self, token: re.Pattern[str], description: str) -> str:
        if not (match := token.match(self._text, self.offset)):
            raise self.create_error(description)
        try:
            value = match["plain"] or _ANY_ESCAPE.sub(_decode_escape, match["quoted"][1:-1])
        except UnicodeDecodeError:
            raise self.create_error(f"{description} with valid escapes") from None
        self.offset = match.end()
        return value


def _decode_escape(match: re.Match[str]) -> str:
    return match["quote"] or codecs.decode(match[0], "unicode_escape")
