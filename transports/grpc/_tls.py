"""Certificates. gRPC says little about a bad file, so Python's `ssl` reads each one first."""

import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from stepwire import StepwireError
from stepwire.transports.grpc._address import Address


def _read(address: Address, option: str) -> bytes:
    try:
        return Path(address.options[option]).read_bytes()
    except OSError as cause:
        raise ValueError(
            f"cannot read {option}={address.options[option]} ({cause.strerror}); give the path of "
            "a PEM file on this machine"
        ) from None


def _refuse_password() -> NoReturn:
    raise ValueError("the key of a grpcs:// listener is encrypted; give one with no passphrase")


def server_credentials(address: Address) -> grpc.ServerCredentials:
    if not {"cert", "key"} <= address.options.keys():
        raise ValueError(
            f"to listen, {address.url} needs a certificate and its private key: add "
            "?cert=FILE&key=FILE, or use grpc:// without TLS"
        )
    chain, key = _read(address, "cert"), _read(address, "key")
    paths = address.options["cert"], address.options["key"]
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*paths, _refuse_password)
    except ssl.SSLError as cause:
        raise ValueError(
            f"cert={paths[0]} and key={paths[1]} are not a certificate and its own private key "
            f"({cause.reason or 'not PEM'}); give a matching pair of PEM files"
        ) from None
    return grpc.ssl_server_credentials([(key, chain)])


def client_credentials(address: Address) -> grpc.ChannelCredentials:
    if "ca" not in address.options:
        return grpc.ssl_channel_credentials()
    authorities = _read(address, "ca")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(address.options["ca"])
    except ssl.SSLError:
        raise ValueError(
            f"ca={address.options['ca']} holds no certificate; give the PEM file of the authority "
            "that signed the server's"
        ) from None
    return grpc.ssl_channel_credentials(authorities)


def check_refusal(address: Address, details: str) -> None:
    """Raises if a failure to connect was the certificate's, since trying again cannot help."""
    if "CERTIFICATE_VERIFY_FAILED" in details:
        raise StepwireError(
            "unauthorized",
            "the server's certificate is not trusted; add ?ca=FILE with the authority that signed "
            f"it, or renew it if it has expired (gRPC: {details})",
        )
    if "Hostname Verification Check failed" in details or "is not in peer certificate" in details:
        raise StepwireError(
            "unauthorized",
            f"the server's certificate is not for {address.host}; dial a name that it lists, or "
            "issue one that lists this",
        )
