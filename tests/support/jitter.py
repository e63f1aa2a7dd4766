"""Hold a rank up at one line, as a busy machine would, so that evidence is taken at that instant."""

import ctypes
import random
import sys


def pause_somewhere(seed):
    chance = random.Random(seed)
    library = chance.choice([ctypes.CDLL, ctypes.PyDLL])  # the second keeps the GIL
    microseconds = chance.choice([300_000, 800_000, 1_800_000])
    odds, seen, paused = chance.choice([10, 40, 150]), set(), []

    def trace(frame, event, argument):
        place = frame.f_code, frame.f_lineno
        if not paused and place not in seen and not chance.randrange(odds):
            paused.append(f"paused for {microseconds} µs by {library.__name__} at {place}")
            print(*paused, flush=True)
            library(None).usleep(microseconds)
        seen.add(place)
        return trace

    sys.settrace(trace)
    frame = sys._getframe(1)
    while frame:
        frame.f_trace, frame = trace, frame.f_back
