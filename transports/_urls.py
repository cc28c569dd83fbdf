"""URLs as users give them. Each transport checks its own."""

import contextlib
import re
import secrets
from collections.abc import Iterable


def list_urls(urls: str | Iterable[str]) -> list[str]:
    """Takes a list of URLs, or one string with commas between them."""
    given = urls.split(",") if isinstance(urls, str) else list(urls)
    if not all(isinstance(url, str) for url in given):
        raise TypeError(f"expected a URL or a list of URLs, not {urls!r}")
    listed = [url.strip() for url in given if url.strip()]
    if not listed:
        raise ValueError("expected at least one URL, such as shm://NAME or tcp://HOST:PORT")
    return listed


def check_url(url: object) -> str:
    if not isinstance(url, str):
        raise TypeError(f"expected a URL such as shm://NAME or tcp://HOST:PORT, not {url!r}")
    return url.strip()


def is_local(url: str) -> bool:
    return url.lower().startswith("local://")


def resolve_local(url: str) -> str:
    """Turns local:// into a shm:// URL whose name nobody else has. Others stay as they are."""
    if not is_local(url := check_url(url)):
        return url
    name, mark, options = url[len("local://") :].partition("?")
    if name:
        raise ValueError(f"{url!r} should be local:// alone; to share a server, use shm://{name}")
    return f"shm://local-{secrets.token_hex(8)}{mark}{options}"


def with_ascii_host(url: str) -> str:
    """The resolver takes an international host name only in its ASCII form."""
    if not url.isascii() and (found := re.fullmatch(r"(\w+://)([^:/?#]+)(:.*)", url)):
        with contextlib.suppress(UnicodeError):
            return found[1] + found[2].encode("idna").decode() + found[3]
    return url
