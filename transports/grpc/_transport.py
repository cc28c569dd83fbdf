"""What the entry points name."""

from stepwire.transports import Listener, Stream, Transport
from stepwire.transports.grpc._address import Address
from stepwire.transports.grpc._dialling import dial
from stepwire.transports.grpc._forks import claim_grpc
from stepwire.transports.grpc._listener import GrpcListener


class GrpcTransport(Transport):
    """Serves and dials grpc:// and grpcs://."""

    def __init__(self, url: str) -> None:
        self._address = Address.parse(url)

    def listen(self, advertise: str | None) -> Listener:
        claim_grpc()
        return GrpcListener(self._address, advertise)

    def dial(self, seconds: float) -> Stream:
        claim_grpc()
        return dial(self._address, seconds)
