"""The timing function that all jobs share."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def time_calls(function: Callable[[], Any], repeats: int = 0) -> tuple[Any, dict[str, float]]:
    """Calls `function`, which must wait for its device, once and then `repeats` times.

    Returns:
      Its last result; and the seconds of the `first` call, with the median of those `again`.
    """
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - started)
    again = statistics.median(seconds[1:]) if repeats else float("nan")
    return result, {"first": seconds[0], "again": again}
