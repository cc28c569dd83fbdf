"""The URL."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, quote, urlsplit

_OPTIONS = {"grpc": ("connections",), "grpcs": ("ca", "cert", "connections", "key")}
# Each connection costs a listener two threads.
_CONNECTIONS_DEFAULT = 1024


def join(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Address:
    url: str
    scheme: str
    host: str
    port: int
    options: dict[str, str]

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme = url.partition(":")[0].lower()
        mistake = ValueError(
            f"{url!r} should look like {scheme}://HOST:PORT, with a port up to 65535 and an IPv6 "
            "address in brackets"
        )
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            raise mistake from None
        if not host or port is None or "@" in parts.netloc or parts.path.strip("/") or "#" in url:
            raise mistake
        # In a path, a plus is a plus.
        options = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        if unknown := options.keys() - _OPTIONS[scheme]:
            known = ", ".join(_OPTIONS[scheme])
            if scheme == "grpc":
                known += " (for TLS, use grpcs://)"
            raise ValueError(f"{url!r} has the unknown option {min(unknown)!r}; it takes {known}")
        if not re.fullmatch(r"[1-9][0-9]{0,5}", options.get("connections", "1")):
            raise ValueError(f"connections in {url!r} must be a number from 1 to 999999")
        return cls(url, scheme, host, port, options)

    @property
    def secure(self) -> bool:
        return self.scheme == "grpcs"

    @property
    def connections(self) -> int:
        return int(self.options.get("connections", _CONNECTIONS_DEFAULT))

    def for_clients(self, host: str, port: int) -> str:
        """Returns the URL without the options that only a server needs."""
        query = f"?ca={quote(self.options['ca'])}" if "ca" in self.options else ""
        return f"{self.scheme}://{join(host, port)}{query}"
