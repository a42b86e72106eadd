"""Keep the credentials in a URL or in `storage_options` out of every message."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

# A password may hold a slash, which a port is told from by its digits.
_USER = re.compile(r"(?<=:/)(/?)((?:[^/@:\s]*:(?![0-9]+/)[^@\s]*|[^/@\s]+)(?:@[^/@\s]*)*?)@(?![^/@\s]*@)")
_QUERY = re.compile(r"\?(\S*?)(?=::|[\s'\"]|$)")
_CHAIN = re.compile("::(?=[a-z0-9]+:)")
_SHORTEST_SECRET = 4


def redacted(text: object) -> str:
    """Without the user, the password and the query, if it is a URL."""
    text = str(text)
    if ":/" not in text:
        return text
    return "::".join(_QUERY.sub("", _USER.sub(r"\1", link)) for link in _CHAIN.split(text))


def secrets_in(value: Any) -> Iterator[str]:
    """Any option may be a secret, since each back end has names of its own."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, str) and "://" in value:
        for found in (*(user for _, user in _USER.findall(value)), *_QUERY.findall(value)):
            yield from (found, *re.split("[:&=]", found))
    elif isinstance(value, str):
        yield value


def scrubbed(text: str, *sources: Any) -> str:
    """A back end's message, without the secrets in `sources`."""
    forms = {form for each in secrets_in(sources) for form in (each, unquote(each), quote(each, safe=""))}
    text = redacted(text)
    for secret in sorted(forms, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    return text
