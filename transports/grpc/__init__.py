"""grpc://HOST:PORT and grpcs://HOST:PORT. A plug-in: it uses stepwire's public interface alone."""

import importlib.util

from stepwire import StepwireError

if importlib.util.find_spec("grpc") is None:
    raise StepwireError(
        "transport_unavailable", "grpc:// and grpcs:// need grpcio: pip install grpcio"
    )

from stepwire.transports.grpc._transport import GrpcTransport

__all__ = ["GrpcTransport"]
