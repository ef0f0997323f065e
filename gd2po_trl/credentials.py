"""Keeps credentials out of everything that is saved, uploaded or logged."""

import re
from collections.abc import Iterator
from typing import Any

REDACTED = "<redacted>"

_CREDENTIAL_WORDS = {"auth", "authorization", "bearer", "cookie", "key", "keys", "pass", "passphrase", "pat", "pwd"}
_CREDENTIAL_ENDINGS = ("token", "apikey", "secret", "secrets", "password", "passwd", "credential", "credentials")
_SPECIAL_TOKEN = re.compile(r"(bos|eos|pad|unk|sep|cls|mask)_token|.*token_ids?")
_URL_CREDENTIAL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])([\w-]*(?:token|key|signature|sig)=)[^&\s]+", re.I)


def names_credential(name: object) -> bool:
    """Whether `name` is like `HF_TOKEN`, `api_key`, `apiKey` or `X-Api-Key`, and not like `max_tokens`."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    if _SPECIAL_TOKEN.fullmatch(snake_case) or snake_case == "keys":
        return False
    words = re.split(r"[^a-z]+", snake_case)
    return any(word in _CREDENTIAL_WORDS or word.endswith(_CREDENTIAL_ENDINGS) for word in words)


def redact(value: Any) -> Any:
    """A copy of nested dicts and lists without the values that are named like credentials, or those inside URLs."""
    if isinstance(value, dict):
        return {key: REDACTED if _is_credential(key, item) else redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if type(value) is str:
        return _URL_CREDENTIAL.sub(lambda match: (match[1] or "") + REDACTED, value)
    return value


def redacted_places(value: Any, path: str = "") -> Iterator[str]:
    """Where `redact` has left its mark in `value`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from redacted_places(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, str) and REDACTED in value:
        yield path


def _is_credential(name: object, value: object) -> bool:
    return names_credential(name) and not isinstance(value, bool | float | None)


def redact_command_line(words: list[str]) -> list[str]:
    """`words` without the values of flags named like credentials, and without mappings that may hold one."""
    result = []
    for previous, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = flag or (previous if previous.startswith("--") and "=" not in previous else "")
        holds_credential = any(map(names_credential, re.findall(r"""([\w-]+)["']?\s*:""", value)))
        result.append(
            flag + equals + (REDACTED if value and (names_credential(name) or holds_credential) else redact(value))
        )
    return result
