"""Certificates for grpcs://, made afresh so that none is kept in the repository."""

from pathlib import Path

import trustme


def issue(folder, *names, **options):
    """The paths of a new authority, and of a certificate for `names` and its key, by URL option."""
    paths = {option: Path(folder, f"{option}.pem") for option in ("ca", "cert", "key")}
    Path(folder).mkdir(exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert(*names, **options)
    authority.cert_pem.write_to_path(paths["ca"])
    issued.cert_chain_pems[0].write_to_path(paths["cert"])
    issued.private_key_pem.write_to_path(paths["key"])
    return paths


def tls_url(paths, host="127.0.0.1"):
    return f"grpcs://{host}:0?" + "&".join(f"{option}={path}" for option, path in paths.items())
