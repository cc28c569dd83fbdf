"""What Spark's settings and scheduler say about a run."""

import re
import time
from typing import Any

from stepwire import StepwireError

_UNIT_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_POLL_SECONDS = 0.1


def _seconds(conf: Any, name: str, default: float) -> float:
    if (text := conf.get(name, None)) is None:
        return default
    match = re.fullmatch(r"([0-9]+)([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNIT_SECONDS:
        raise ValueError(f"{name} must be a time such as 120s or 2min, not {text!r}")
    return int(match[1]) * _UNIT_SECONDS[match[2]]


def timeouts(conf: Any) -> tuple[float, float]:
    """Returns the timeouts for the servers and for the driver, with Spark's own defaults."""
    network = _seconds(conf, "spark.network.timeout", 120)
    return _seconds(conf, "spark.rpc.askTimeout", network), network


def driver_address(conf: Any, port: int) -> tuple[str, str]:
    """The URL to listen on, and the host that executors dial."""
    host = conf.get("spark.driver.host").strip("[]")
    bound = conf.get("spark.driver.bindAddress", host).strip("[]")
    return f"tcp://{f'[{bound}]' if ':' in bound else bound}:{port}", host


def wait_for_slots(context: Any, world: int, timeout: float) -> None:
    """Gives up after `timeout`, since Spark itself would keep trying for ten minutes."""
    if context.getConf().get("spark.dynamicAllocation.enabled", "").strip().lower() == "true":
        raise ValueError(
            "Spark runs no barrier stage under dynamic allocation; set "
            "spark.dynamicAllocation.enabled to false"
        )
    scala = context._jsc.sc()  # PySpark has no call of its own for this.
    profile = scala.resourceProfileManager().defaultResourceProfile()
    deadline = time.monotonic() + (0 if scala.isLocal() else timeout)
    while (slots := scala.maxNumConcurrentTasks(profile)) < world:
        if time.monotonic() >= deadline:
            raise StepwireError(
                "limit_exceeded",
                f"world is {world}, and all ranks run at once, but Spark has task slots for "
                f"{slots}; lower world, add executors or cores, or raise slots_timeout if "
                "executors are still starting",
            )
        time.sleep(_POLL_SECONDS)
