"""Reading URLs, for every transport."""

from collections.abc import Collection, Iterable
from urllib.parse import SplitResult, parse_qsl, urlsplit


def list_urls(urls: str | Iterable[str]) -> list[str]:
    """From a list, or from one string with commas between them."""
    given = urls.split(",") if isinstance(urls, str) else list(urls)
    if not all(isinstance(url, str) for url in given):
        raise TypeError(f"expected a URL or a list of URLs, not {urls!r}")
    listed = [url.strip() for url in given if url.strip()]
    if not listed:
        raise ValueError("expected at least one URL, such as shm://NAME or tcp://HOST:PORT")
    return listed


def split_url(
    url: str, form: str, options: Collection[str] = ()
) -> tuple[SplitResult, dict[str, str]]:
    """The parts and the options of a URL that should look like `form`."""
    try:
        parts = urlsplit(url)
    except ValueError as cause:
        raise ValueError(f"{url!r} should look like {form} ({cause})") from None
    if not parts.netloc or "@" in parts.netloc or parts.path not in ("", "/") or parts.fragment:
        raise ValueError(f"{url!r} should look like {form}")
    given = dict(parse_qsl(parts.query, keep_blank_values=True))
    if unknown := given.keys() - options:
        known = ", ".join(options) or "no options"
        raise ValueError(f"{url!r} has the unknown option {min(unknown)!r}; it takes {known}")
    return parts, given
