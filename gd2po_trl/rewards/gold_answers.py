"""Writes a gold answer so that math-verify reads all of it. Outside of `$…$` it takes the 3 of `3\\sqrt{5}`."""

import math
import re
import unicodedata
from decimal import Decimal

# LaTeX's delimiters, the marks of a final answer, and Python's power, which is no LaTeX.
_IS_MARKED = re.compile(r"(?<!\\)\$|\\boxed|\\fbox|(?<!\\)\\[(\[]|####|\*\*")
_NO_ANSWER = re.compile(r"#?n/a|nan|null|[-–—?]?", re.IGNORECASE)  # as tables mark an empty cell
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")
_NOT_FOR_LATEX = re.compile(r"[€£¥₹][\d.,]+|-?\d{1,3}( \d{3})+(\.\d+)?")  # numbers that math-verify reads only in text
# A number with a unit that LaTeX would read as a product of variables.
_QUANTITY = re.compile(
    r"(?:[A-Z]{3} )?(-?[\d.,]+)(?: ?°[CF]?| [A-Z]{2,}| (?:[kcm]?m|ft|in|mi|k?g)(?:/[a-z]+)?(?:\^[23]|[²³])?)?"
)
_CALCULATION = re.compile(r"[-+*/()\d. ]+= *(-?[\d./]+)")
# Mathematics as it is typed without LaTeX.
_TO_LATEX = {
    r"(?<![\\A-Za-z])pi\b": r"\\pi",
    r"(?:(?<![\\A-Za-z])sqrt|√)\(([^()]*)\)": r"\\sqrt{\1}",
    r"√(\d+|[a-z])": r"\\sqrt{\1}",
    r"^(-?\d+) (\d+)/(\d+)$": r"\1\\frac{\2}{\3}",
}
_FRACTION = re.compile("[¼-¾⅐-⅞]")
_EXPONENT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
# A word of prose, outside of braces. Two small letters are rather a product, or a unit.
_WORD = re.compile(r"((?<!\S)(?:[A-Z][a-z]+|[a-z]{3,}|is)[.,:]?(?!\S)(?![^{]*\})|[^\W\x00-\x7f]{2,}(?![^{]*\}))")


def readable_gold(gold: object) -> str | None:
    """`gold` as text with its mathematics marked, or None where the row has no single answer."""
    if isinstance(gold, list) and len(gold) == 1:
        (gold,) = gold
    if not isinstance(gold, str | int | float | Decimal) or (isinstance(gold, float) and not math.isfinite(gold)):
        return None
    text = str(gold).strip()
    if _NO_ANSWER.fullmatch(text):
        return None
    if _SCIENTIFIC.fullmatch(text):  # LaTeX takes the e for Euler's number
        text = format(Decimal(text), "f")
    if _IS_MARKED.search(text) or _NOT_FOR_LATEX.fullmatch(text):
        return text
    if number := _QUANTITY.fullmatch(text) or _CALCULATION.fullmatch(text):
        return _marked(number[1])
    text = _EXPONENT.sub(_as_exponent, _FRACTION.sub(_as_fraction, text))
    for typed, latex in _TO_LATEX.items():
        text = re.sub(typed, latex, text)
    pieces = _WORD.split(text)
    if len(pieces) == 1:
        return _marked(text)
    return "".join(f" {_marked(piece)} " if "\\" in piece or "^" in piece else piece for piece in pieces)


def _as_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _as_exponent(match: re.Match[str]) -> str:
    digits = unicodedata.normalize("NFKC", match[0]).replace("\N{MINUS SIGN}", "-")
    return f"^{{{digits}}}"


def _marked(mathematics: str) -> str:
    without_full_stop = re.sub(r"(?<!\\right)\.$", "", mathematics.strip())
    return f"$${without_full_stop}$$"
