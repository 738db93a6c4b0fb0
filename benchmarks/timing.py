"""Timing that is fair to every engine on a noisy machine."""

import statistics
import time

# Idle thread pools spin for a while, and would take cores from the next engine.
PAUSE = 0.15
TURN = 0.2


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def one_turn(call):
    end = time.perf_counter() + TURN
    turn = [seconds_of(call)]
    while time.perf_counter() < end:
        turn.append(seconds_of(call))
    # The first call woke the pool and refilled the caches. A long one hardly notices.
    return turn[1:] or turn


def take_turns(calls, settings, rounds=5):
    """The median seconds of each call. Turns spread a disturbance over all of them."""
    samples = {name: [] for name in calls}
    for _ in range(2 if settings.quick else rounds):
        for name, call in calls.items():
            time.sleep(PAUSE)
            samples[name] += one_turn(call)
    return {name: statistics.median(times) for name, times in samples.items()}
