"""grpc://HOST:PORT and grpcs://HOST:PORT. A plug-in: it uses stepwire's public interface alone."""

import importlib.util
import os

from stepwire import StepwireError

if importlib.util.find_spec("grpc") is None:
    raise StepwireError(
        "transport_unavailable", "grpc:// and grpcs:// need grpcio: pip install grpcio"
    )
# gRPC's fork support starts threads in every child, which can crash on the old ones' state.
# grpcio 1.80 reads the variable as it is imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from stepwire.transports.grpc._transport import GrpcTransport

__all__ = ["GrpcTransport"]
