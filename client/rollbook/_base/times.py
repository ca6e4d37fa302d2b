"""Times as they are sent and stored, and the intervals on which writers, servers and readers agree."""

import time

HEARTBEAT_SECONDS = 15.0
SILENCE_SECONDS = 60.0  # a writer that was not heard for this long is lost
SKEW_MICROS = 1_000_000  # two hosts whose times are closer than this agree


def now_micros() -> int:
    return time.time_ns() // 1000
