"""A cell's value is written as its number format shows it, but dates are always in ISO order."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext

_LITERAL = r'"[^"]*"|[\\_*].|\[[^]]*\]'
_SECTION = re.compile(rf"(?:^|;)((?:{_LITERAL}|[^;])*)")
_CONDITION = re.compile(r"\[([<>=]{1,2}) *(-?\d*\.?\d+)\]")
_TOKEN = re.compile(rf"{_LITERAL}|(?P<digits>\.?[#0?][#0?,.]*|(?i:General))|.")


def as_shown(value: object, format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, format)
    if isinstance(value, date | time | timedelta):
        return _moment(value, re.sub(r"\[([hms]+)\]|" + _LITERAL, r"\1", format.lower()))
    return str(value)


def _moment(value: date | time | timedelta, codes: str) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        clock = f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}"
        return clock + f":{seconds:02}" * ("s" in codes)
    clock = f"{value:%H:%M:%S}" if "s" in codes else f"{value:%H:%M}"
    if not (isinstance(value, datetime | date) and re.search("[dy]|mmm", codes)):
        return clock if re.search("[hs]", codes) else value.isoformat()
    day = value.isoformat()[: 10 if "d" in codes else 7 if "m" in codes else 4]
    return f"{day} {clock}" if "h" in codes else day


def _number(value: float, format: str) -> str:
    # openpyxl's copy of Excel's Accounting format lacks its semicolons.
    general, sections = f"{value:.15g}", _SECTION.findall(format.replace(")_(", ");_("))
    # Scientific notation, fractions and text leave the number as it is.
    if re.search(r"[Ee][-+]|[?#0]/[?#\d]|^@$", re.sub(_LITERAL, "", format)):
        return general
    at = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    if has_conditions := _CONDITION.search(format):
        sections.append("General")
        at = next(at for at, section in enumerate(sections) if _is_met(section, value))
    tokens = list(_TOKEN.finditer(sections[at]))
    pieces = ["" if token["digits"] else _literal(token[0]) for token in tokens]
    places = [place for place, token in enumerate(tokens) if token["digits"]]
    number = abs(Decimal(general)) * 100 ** sum(token[0] == "%" for token in tokens)
    digits = _digits(number, "".join(tokens[place][0] for place in places)) if places else ""
    for place in reversed(places):  # A format such as 000-0000 spreads them from the right.
        cut = 0 if place == places[0] else max(0, len(digits) - len(tokens[place][0]))
        digits, pieces[place] = digits[:cut], digits[cut:]
    # A sheet may mark a loss by its colour alone, which text cannot show.
    has_sign = re.search("[-(\u2212\u25b2\u25b3]|[CD]R", "".join(pieces), re.I)
    is_marked = (at == 1 or has_conditions) and has_sign
    return "-" * (value < 0 and not is_marked and bool(places)) + "".join(pieces).strip()


def _is_met(section: str, value: float) -> bool:
    if not (condition := _CONDITION.search(section)):
        return True
    bound = float(condition[2])
    return ("<" if value < bound else ">" if value > bound else "=") in condition[1]


def _literal(token: str) -> str:
    if token.startswith("[$"):  # This is a currency, and then a locale.
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*" else token.removeprefix("\\").strip('"')


def _digits(number: Decimal, pattern: str) -> str:
    if "general" in pattern.lower():
        return f"{float(number):.15g}"
    number /= 1000 ** (len(pattern) - len(pattern := pattern.rstrip(",")))
    whole, _, fraction = pattern.partition(".")
    with localcontext(rounding=ROUND_HALF_UP):
        left, _, right = f"{number:{',' * (',' in whole)}.{len(fraction)}f}".partition(".")
    right = right.rstrip("0").ljust(fraction.count("0"), "0")
    left = left.lstrip("0").zfill(whole.count("0"))
    return f"{left or 0}.{right}" if right else left
