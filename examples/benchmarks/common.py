"""What the benchmarks share: interleaving, and a row that shows a figure beside its target."""

import random
import statistics


def interleaved(contenders, rounds):
    """Each contender's median. A contender is a function that takes one reading and returns it."""
    readings, order = {name: [] for name in contenders}, list(contenders)
    for _ in range(rounds):
        random.shuffle(order)
        for name in order:
            readings[name].append(contenders[name]())
    return {name: statistics.median(values) for name, values in readings.items()}


def report(what, figure, *, at_least=None, at_most=None, detail=""):
    target = f"≥ {at_least}" if at_least is not None else f"≤ {at_most}" if at_most is not None else "none"
    is_missed = (at_least is not None and not figure >= at_least) or (at_most is not None and not figure <= at_most)
    print(f"{what:<58} {figure:>8.3f}  target {target:<8} {'MISSED' if is_missed else '':<6} {detail}", flush=True)
