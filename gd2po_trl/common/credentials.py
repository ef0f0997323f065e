"""Keeps credentials out of everything that is saved, uploaded, logged or printed.

A credential is known by its field's name, by its shape, or by its value once `remember_secrets` has seen it.
"""

import re
from typing import Any

REDACTED = "<redacted>"

# Fields, by their names in snake case.
_SECRET_FIELD = re.compile(
    r"(?<![a-z])(auth|authorization|bearer|cookie|dsn|passphrase|pat|pwd)(?![a-z])"
    r"|(apikey|secrets?|password|passwd|credentials?)(?![a-z])|(api|access|auth|hub|hf)_(key|token)(_|$)"
)
_SECRET_VARIABLE = re.compile(r"((?<![a-z])(keys?|pass)|token)(?![a-z])")  # for a name in capitals
_KEY_FIELD = re.compile(r"(?!keys$)(?:.*?_)??(?:(?P<of>[a-z0-9]*)_)?(keys?|pass|[a-z]*token)(_?\d+)?")
_PLAIN_FIELD = re.compile(  # what a key or a token can be of, and be no secret: answer_key, eos_token
    r"(answer|solution|truth|gold|gt|reference|target|label|column|field|dict|json|sort|group|id|name|text|content|prompt|"
    r"question|input|output|completion|response|result|score|reward|metric|data|source|task|test|first|second|last|must|"
    r"bos|eos|pad|unk|sep|cls|mask|start|begin|end|stop|open|close|special|think|step|image|yes|no|good|bad|positive|"
    r"negative|true|false)s?"
)
_FREE_FORM = re.compile(r"args|env|\w+_kwargs")  # the fields whose content is the user's own
_LABEL = re.compile(r"--?[\w-]+|[A-Za-z]+([_-][A-Za-z]+)+|Authorization|Cookie")  # names the next item of a list

# Shapes in text.
_URL = re.compile(r"(?P<scheme>\b[a-zA-Z][\w+.-]{1,20}://)(?P<rest>\S*[^\s'\".,:;)\]}])")
_TOKEN = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|wandb_v1_|AKIA|AIza)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|(?<=\b[Bb]earer )(?=[\w.~+/=\\-]*[\d_A-Z.-]\w)[\w.~+/=\\-]{6,}"
)
_ASSIGNMENT = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,80}+)=(?P<value>[^\s,;]+)")
_HEADER = re.compile(r"""(?:^|["'])\s*(?P<name>[\w-]{1,80})["']?\s*:\s*(?=(?P<value>\S(?:(?!,\s*["']|\}).){0,80}))""")
_FLAG = re.compile(r"(?:^|\s)--([\w-]{1,80}) \S")

# Ordinary text of those shapes. Anything else is taken out, also where it is in doubt.
_PLAIN_PAIR = re.compile(
    r"([\w-]+=[\"'`<]*(value\d?|true|false|none|null|your_api_key|\.{3})"
    rf"|(key|pass|token)==?[\"']?({_PLAIN_FIELD.pattern}|[a-z]|\d\d?|type|len|abs|lambda|str\.lower))[\"'`>).]*",
    re.IGNORECASE,
)
_PLAIN_QUERY = re.compile(r"((download|raw|dl|export|format|output)=(true|1|download|csv|tsv|jsonl?|parquet)(&|$))+")
_MODEL_NAME = re.compile(r"(hf|sk(?=.*-\d{1,3}[bBM]\b))([-_](?![^-_]{16})(?>([A-Z]*[a-z]*){1,3}\d{0,4}[a-zA-Z]?))+")
_known_secrets: set[str] = set()


def names_credential(name: object) -> bool:
    """Whether `name` is that of a credential, like `HF_TOKEN` or `X-Api-Key`, unlike `max_tokens` or `answer_key`."""
    field = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()).strip("_")
    if re.search(r"(?<![a-z])(env|var|variable|file|path|column)$", field):  # it says where a credential is
        return False
    if _SECRET_FIELD.search(field) or (str(name).isupper() and _SECRET_VARIABLE.search(field)):
        return True
    return bool((key := _KEY_FIELD.fullmatch(field)) and not _PLAIN_FIELD.fullmatch(key["of"] or ""))


def redact_urls(text: str) -> str:
    """Return `text` with each URL's user, query and fragment taken out."""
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
    """Redact remembered secrets, and credentials of a known shape, from text such as a library's error."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _TOKEN.sub(lambda token: token[0] if _is_model_name(token[0]) else REDACTED, redact_urls(text))
    return _ASSIGNMENT.sub(lambda pair: f"{pair['name']}={REDACTED}" if _is_secret_pair(pair) else pair[0], text)


def _is_model_name(word: str) -> bool:
    """Whether `word` only begins like a token, as `hf_Qwen3-8B-Instruct` does."""
    return bool(_MODEL_NAME.fullmatch(word)) and not any(map(names_credential, re.split("[-_]", word)))


def _is_secret_pair(pair: re.Match[str]) -> bool:
    return names_credential(pair["name"]) and not _PLAIN_PAIR.fullmatch(f"{pair['name']}={pair['value']}")


def remember_secrets(value: Any, name: object = "") -> None:
    """Record the credentials nested in `value`, so that `redact_text` removes them when a reward's error quotes one."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            remember_secrets(item, "" if _is_users_label(name, item) else key)
    elif isinstance(value, str) and len(value.strip()) >= 12 and _is_secret_field(name, value):
        _known_secrets.add(value.strip())  # a shorter one may be an ordinary word too


def redact(value: Any, name: object = "", free_form: bool = False) -> Any:
    """A copy of nested dicts and lists without their credentials, known by name or by form."""
    if name == "reward_goals":  # only numbers and the names of rewards, of which "pass" or "auth" may be one
        return value
    if _is_secret_field(name, value):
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
    return REDACTED if free_form and _holds_credential(value, name) else redact_text(value)


def _is_users_label(mapping_name: object, item: object) -> bool:
    """Whether the key of `item` only labels a data set, an environment or a judge's criterion, as "secrets" may."""
    is_sentence = isinstance(item, str) and len(item.split()) > 2
    return mapping_name in ("eval_datasets", "environment_factory") or (mapping_name == "criteria" and is_sentence)


def _is_secret_field(name: object, value: object) -> bool:
    may_be_markup = str(name).endswith("_token") and name != "hub_token"
    is_markup = may_be_markup and re.fullmatch(r"\s*(<[^<>]*>|\[/?[A-Z]+\]|\W*)\s*", str(value))
    is_count = type(value) is int and abs(value) < 1000
    is_column = name == "key" and _PLAIN_FIELD.fullmatch(str(value))  # as in {key: answer}
    return not (isinstance(value, bool | float | None) or is_markup or is_count or is_column) and names_credential(name)


def _holds_credential(text: str, name: object) -> bool:
    """Whether `text` has a credential's flag or header, or is one long random word that is no revision."""
    if any(names_credential(header["name"]) for header in _HEADER.finditer(text)):
        headers = [header for part in (text, *text.splitlines()) for header in _HEADER.finditer(part)]
        is_rubric = re.search(r"\bfail:", text, re.IGNORECASE)  # "Pass: … Fail: …"
        headers = [header for header in headers if not (is_rubric and header["name"].lower() == "pass")]
        if any(map(_is_secret_pair, headers)) or _has_random_word(text, 8):
            return True
    is_revision = re.search(r"revision|commit|sha|hash|checksum", str(name), re.IGNORECASE)
    is_random = re.fullmatch(r"\s*[\w.=+-]+\s*", text) and _has_random_word(text, 24) and not is_revision
    return bool(is_random) or any(map(names_credential, _FLAG.findall(text)))


def _has_random_word(text: str, length: int) -> bool:
    return any(not (word.isalpha() or word.isdigit()) for word in re.findall(rf"[a-zA-Z\d]{{{length},}}", text))


def marked_texts(value: Any, path: str = "") -> dict[str, str]:
    """The strings nested in `value` that hold the mark which `redact` leaves, by their dotted paths."""
    if not isinstance(value, dict | list | tuple):
        return {path: value} if isinstance(value, str) and REDACTED in value else {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = (marked_texts(item, f"{path}.{key}" if path else str(key)) for key, item in items)
    return {place: text for texts in found for place, text in texts.items()}


def redacted_places(value: Any) -> list[str]:
    """The dotted paths in `value` at which `redact` takes something out, without those that hold its mark already."""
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
