"""Keeps credentials out of everything that is saved, uploaded, logged or printed."""

import re
from typing import Any

REDACTED = "<redacted>"

_CREDENTIAL_WORDS = {"auth", "authorization", "bearer", "cookie", "dsn", "passphrase", "pat", "pwd"}
_CREDENTIAL_ENDINGS = ("apikey", "secret", "secrets", "password", "passwd", "credential", "credentials")
# Each of these is a credential, unless the word before it is one of `_PLAIN_KINDS`.
_AMBIGUOUS_ENDING = re.compile(r"(?:^|(?P<kind>[a-z0-9]*)_)(?:keys?|pass|[a-z]*token)(?:_?\d+)?$")
_PLAIN_KINDS = re.compile(
    r"(answer|solution|truth|gold|gt|reference|target|label|column|field|dict|json|sort|group|id|name|text|content|prompt|"
    r"question|input|output|completion|response|result|score|reward|metric|data|source|task|test|first|second|last|must|"
    r"bos|eos|pad|unk|sep|cls|mask|start|begin|end|stop|open|close|special|think|step|image|yes|no|good|bad|positive|"
    r"negative|true|false)s?"
)
_FREE_FORM = re.compile(r"args|env|\w+_kwargs")
_NAMES_A_VERSION = re.compile(r"revision|commit|sha|hash|checksum", re.IGNORECASE)

_URL = re.compile(r"(?P<scheme>\b[a-zA-Z][\w+.-]{1,20}://)(?P<rest>\S*[^\s'\".,:;)\]}])")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|wandb_v1_|AKIA|AIza)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|(?<=\b[Bb]earer )(?=[\w.~+/=\\-]*[\d_A-Z.-]\w)[\w.~+/=\\-]{6,}"
)
_ASSIGNMENT = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,80}+)=(?P<value>[^\s,;]+)")
# The value runs to the end of the line or of the JSON entry.
_HEADER = re.compile(r"""(?:^|["'])\s*(?P<name>[\w-]{1,80})["']?\s*:\s*(?=(?P<value>\S(?:(?!,\s*["']|\}).){0,80}))""")
_LABEL = re.compile(r"--?[\w-]+|[A-Za-z]+([_-][A-Za-z]+)+|Authorization|Cookie")
_RANDOM = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{24,}")
_FLAG = re.compile(r"(?:^|\s)--(?P<name>[\w-]{1,80}) \S")
_MIN_SECRET_LENGTH = 12  # a shorter one may be an ordinary word too
_known_secrets: set[str] = set()

# The exceptions for ordinary text. Each is a closed list, so that a value in doubt is still taken out.
_PLACEHOLDER = re.compile(
    r"val(ue)?s?\d?|true|false|none|null|your[_-]((api|access|hf)[_-])?(key|token|password)([_-]here)?"
)
_EVERYDAY_NAME = re.compile(r"(key|pass|token)s?_?\d?", re.IGNORECASE)  # prose and code use these for other things
_EVERYDAY_VALUE = re.compile(
    rf"{_PLAIN_KINDS.pattern}|[a-z]|\d\d?|fail|word|number|type|string|bool(ean)?|"
    r"lambda|len|str|int|float|abs|min|max|sum|lower|get|count"
)
_FAIL_CLAUSE = re.compile(r"\bfail:", re.IGNORECASE)
_PLAIN_QUERY = re.compile(r"((download|raw|dl|export|format|output)=(true|1|download|csv|tsv|jsonl?|parquet)(&|$))+")
_MODEL_SIZE = re.compile(r"\d{1,3}[bBM]")
_NAME_PART = re.compile(r"(?=.{1,15}$)([A-Z]*[a-z]*){1,3}\d{0,4}[a-zA-Z]?")
_LETTERS_AND_DIGITS = re.compile(r"\b(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{8,}")


def names_credential(name: object) -> bool:
    """Whether `name` is that of a credential, like `HF_TOKEN` or `X-Api-Key`, unlike `max_tokens` or `answer_key`."""
    snake_case = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()).strip("_")
    words = re.split(r"[^a-z]+", snake_case)
    if words[-1] in ("env", "var", "variable", "file", "path", "column"):  # it says where a credential is
        return False
    if any(word in _CREDENTIAL_WORDS or word.endswith(_CREDENTIAL_ENDINGS) for word in words):
        return True
    if re.search(r"(api|access|auth|hub|hf)_(key|token)(_|$)", snake_case):
        return True
    if str(name).isupper():  # a variable of the environment
        return any(word in ("key", "keys", "pass") or word.endswith("token") for word in words)
    ending = _AMBIGUOUS_ENDING.search(snake_case)
    return bool(ending and snake_case != "keys" and not _PLAIN_KINDS.fullmatch(ending["kind"] or ""))


def redact_urls(text: str) -> str:
    """`text` with each URL's user, query and fragment taken out."""
    return _URL.sub(lambda url: url["scheme"] + _redact_after_scheme(url["rest"]), text) if "://" in text else text


def _redact_after_scheme(rest: str) -> str:
    user, at, place = rest.rpartition("@")
    # A password may hold any character. In hf://org/name@revision, no colon comes before the first slash.
    if not at or not re.match(r"[^/:@]*(:|@|$)", user):
        user, place = "", rest
    elif re.search(r"[?#]", user):  # whether that @ is in the password or in the query, nobody can tell
        return REDACTED
    if not _PLAIN_QUERY.fullmatch(place.partition("?")[2]) or "#" in place:
        place = re.sub(r"([?#]).+", rf"\1{REDACTED}", place)
    return (f"{REDACTED}@" if user else "") + place


def redact_text(text: str) -> str:
    """Redact remembered secrets, and credentials recognizable by their form, from text such as a library's error."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _KNOWN_SHAPES.sub(lambda match: match[0] if _names_a_model(match[0]) else REDACTED, redact_urls(text))
    return _ASSIGNMENT.sub(lambda match: f"{match['name']}={REDACTED}" if _gives_credential(match) else match[0], text)


def _names_a_model(word: str) -> bool:
    """Whether `word`, which begins like a token, is a name such as `hf_Qwen3-8B-Instruct` or `sk-Llama-3-8B-Instruct`.

    The Hub's tokens are one long run of letters. A server's owner may make up any `sk-` key, so that needs a size too.
    """
    prefix, *parts = re.split(r"[-_]", word)
    is_words = all(_NAME_PART.fullmatch(part) and not names_credential(part) for part in parts if part)
    return is_words and (prefix == "hf" or (prefix == "sk" and any(map(_MODEL_SIZE.fullmatch, parts))))


def _gives_credential(pair: re.Match[str]) -> bool:
    """Whether a name and its value in a text are a credential, unlike `key=value`, `key=len` or `"pass": true`."""
    name, value = pair["name"], pair["value"]
    is_placeholder = _PLACEHOLDER.fullmatch(value.lower().strip("\"'`<>{}[]().,:*!?")) or value.strip("\"'`") == "..."
    return names_credential(name) and not (is_placeholder or _is_everyday(name, value))


def _is_everyday(name: object, value: str) -> bool:
    """Whether this is a pair such as `key=len)`, `key=str.lower` or `pass=no`: a common word for a common word."""
    words = re.split(r"[._]", value.lower().lstrip("=\"'`<{[(").rstrip("\"'`>}]).,:?"))
    return bool(_EVERYDAY_NAME.fullmatch(str(name))) and len(words) < 3 and all(map(_EVERYDAY_VALUE.fullmatch, words))


def remember_secrets(value: Any, name: object = "") -> None:
    """Record the credentials nested in `value`, so that `redact_text` removes them when a reward's error quotes one."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            remember_secrets(item, "" if _is_users_label(name, item) else key)
    elif isinstance(value, str) and len(value.strip()) >= _MIN_SECRET_LENGTH and _is_named_credential(name, value):
        _known_secrets.add(value.strip())


def redact(value: Any, name: object = "", free_form: bool = False) -> Any:
    """A copy of nested dicts and lists without their credentials, known by name or by form."""
    if name == "reward_goals":  # only numbers and the names of rewards, of which "pass" or "auth" may be one
        return value
    if _is_named_credential(name, value):
        return REDACTED
    free_form = free_form or bool(_FREE_FORM.fullmatch(str(name)))
    if isinstance(value, dict):
        names = {"value": value.get("name")} if free_form else {}  # as in {name: Authorization, value: …}
        return {
            key: redact(item, "" if _is_users_label(name, item) else names.get(key) or key, free_form)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        # As in ["--api-key", "…"] and ["Authorization", "…"].
        labels = [item if free_form and _LABEL.fullmatch(str(item)) else "" for item in value]
        return type(value)(redact(item, label, free_form) for label, item in zip(["", *labels], value, strict=False))
    if type(value) is not str:
        return value
    if free_form and _holds_credential(value, name):
        return REDACTED
    return redact_text(value)


def _is_users_label(mapping_name: object, item: object) -> bool:
    """Whether the key of `item` only labels a data set, an environment or a judge's criterion, as "secrets" may."""
    is_sentence = isinstance(item, str) and len(item.split()) > 2
    return mapping_name in ("eval_datasets", "environment_factory") or (mapping_name == "criteria" and is_sentence)


def _is_named_credential(name: object, value: object) -> bool:
    may_be_a_word = str(name).endswith("_token") and name != "hub_token"
    is_markup = may_be_a_word and re.fullmatch(r"\s*(<[^<>]*>|\[/?[A-Z]+\]|\W*)\s*", str(value))
    is_count = type(value) is int and abs(value) < 1000
    is_word = name == "key" and isinstance(value, str) and _is_everyday(name, value)  # as in {key: answer}
    return not (isinstance(value, bool | float | None) or is_markup or is_count or is_word) and names_credential(name)


def _holds_credential(text: str, name: object) -> bool:
    if any(names_credential(flag["name"]) for flag in _FLAG.finditer(text)):
        return True
    if any(names_credential(header["name"]) for header in _HEADER.finditer(text)):
        # It may be a rubric's "Pass: … Fail: …", but only if nothing else in the text could be a secret.
        headers = [header for part in (text, *text.splitlines()) for header in _HEADER.finditer(part)]
        if _FAIL_CLAUSE.search(text):
            headers = [header for header in headers if header["name"].lower() != "pass"]
        if any(map(_gives_credential, headers)) or _LETTERS_AND_DIGITS.search(text):
            return True
    is_one_word = re.fullmatch(r"\s*[\w.=+-]+\s*", text)
    return bool(is_one_word and _RANDOM.search(text) and not _NAMES_A_VERSION.search(str(name)))


def marked_texts(value: Any, path: str = "") -> dict[str, str]:
    """The strings nested in `value` that hold the mark which `redact` leaves, by their dotted paths."""
    if not isinstance(value, dict | list | tuple):
        return {path: value} if isinstance(value, str) and REDACTED in value else {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = (marked_texts(item, f"{path}.{key}" if path else str(key)) for key, item in items)
    return {place: text for texts in found for place, text in texts.items()}


def redacted_places(value: Any) -> list[str]:
    """The dotted paths in `value` at which `redact` takes something out. A user's own text may hold its mark too."""
    given = marked_texts(value)
    return [place for place, text in marked_texts(redact(value)).items() if given.get(place) != text]


def redact_command_line(words: list[str]) -> list[str]:
    """`words` without the values of flags named like credentials, and without mappings that may hold one."""
    result = []
    for previous, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = flag or (previous if previous.startswith("--") and "=" not in previous else "")
        is_mapping = value.lstrip().startswith(("{", "[")) and ":" in value
        is_free_form = is_mapping and (_FREE_FORM.fullmatch(name.lstrip("-").replace("-", "_")) or "args" in value)
        result.append(flag + equals + (REDACTED if is_free_form else redact(value, name)))
    return result
