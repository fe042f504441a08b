"""Times Python calls on the CPU."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping

Call = Callable[[], object]


def median_seconds(call: Call, budget: float) -> float:
    call()
    once = timeit.timeit(call, number=1)
    batch = max(1, int(1e-4 / once))
    samples: list[float] = []
    deadline = time.perf_counter() + budget
    while not samples or time.perf_counter() < deadline:
        samples.append(timeit.timeit(call, number=batch) / batch)
    return statistics.median(samples)


def race(calls: Mapping[str, Call], budget: float = 0.03, rounds: int = 3) -> dict[str, float]:
    """Each call's best median. They take turns, so that a noisy moment cannot decide a ratio."""
    times = [{name: median_seconds(call, budget) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(one[name] for one in times) for name in calls}
