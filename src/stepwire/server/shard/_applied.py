"""The assigns and deletes that have been applied, so that one that is sent again is not."""

from collections import OrderedDict
from collections.abc import Iterator

from stepwire.log._notes import RequestId

# A request is only sent again within its timeout, as soon as its client has a new connection.
_APPLIED_REQUESTS_MAX = 1 << 16


class AppliedRequests:
    """Oldest first. None stands for a request whose client does not name itself."""

    def __init__(self) -> None:
        self._requests: OrderedDict[RequestId, None] = OrderedDict()

    def add(self, request: RequestId | None) -> None:
        if request is not None:
            self._requests[request] = None
            if len(self._requests) > _APPLIED_REQUESTS_MAX:
                self._requests.popitem(last=False)

    def __contains__(self, request: RequestId | None) -> bool:
        return request in self._requests

    def __iter__(self) -> Iterator[RequestId]:
        return iter(self._requests)
