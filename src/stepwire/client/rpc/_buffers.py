"""Where the arrays of `Client.empty` come from, and the memory that calls are packed in."""

import math
import operator
import resource
import threading
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stepwire._memory import _recycling
from stepwire.client.rpc._area import Area
from stepwire.client.rpc._driver import Driver


class Buffers:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # With several shards, each one's rows lie apart, and are copied anyway.
        self._can_share = driver.can_use_area
        # An area would take 16 GiB of a limited address space, from a user who asked for none.
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        self.sharing_shards = 0 if is_limited else driver.count_sharing_shards()
        self.area: Area | None = None
        self._creating, self._has_warned = threading.Lock(), False

    def empty(self, shape: int | Sequence[int]) -> NDArray[np.float32]:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if self._can_share and not self._driver.closed and min(sizes, default=1) > 0:
            try:
                return (self.area or self._create()).empty(sizes, math.prod(sizes))
            except (OSError, OverflowError) as cause:
                plain = np.empty(sizes, np.float32)
                if not self._has_warned:
                    self._has_warned = True
                    warnings.warn(
                        f"there is no room in shared memory for an array of {plain.nbytes:,} bytes "
                        f"({cause}), so it is a plain one, which is copied; keep fewer such arrays",
                        stacklevel=3,
                    )
                return plain
        return _recycling.empty(sizes, np.float32)

    def shared(self, size: int) -> NDArray[np.float32] | None:
        """So many bytes of the area. None if it has no room, and the call is then copied."""
        try:
            return (self.area or self._create()).empty((size // 4,), size // 4)
        except OSError:
            return None

    def close(self) -> None:
        _recycling.free_idle()
        if self.area is not None and not self._driver.forked:
            self.area.close()

    def _create(self) -> Area:
        with self._creating:
            if self.area is None:
                self._driver.use_area(area := Area())
                self.area = area
            return self.area
