"""Timing that all benchmarks share."""

import itertools
import time


def race(contenders, rounds=5):
    """Time each function: its first call, its best later call, and its result.

    Later calls take turns, so that a slow spell of the machine hits all contenders alike.
    """
    times = {name: [] for name in contenders}
    results = {}
    for _ in range(1 + rounds):
        for name, function in contenders.items():
            time.sleep(0.2)  # lets the last contender's threads stop spinning
            begin = time.perf_counter()
            results[name] = function()
            times[name].append(time.perf_counter() - begin)
    return {
        name: (spent[0], min(spent[1:] or spent), results[name]) for name, spent in times.items()
    }


def table(header, rows):
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
