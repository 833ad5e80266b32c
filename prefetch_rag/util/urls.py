"""These functions tell URLs from paths, hide their secrets, and recognise loopback hosts."""

import re
from ipaddress import ip_address


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place


def without_secrets(text: str) -> str:
    """Remove the user, the password and the query from each URL in a text."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
