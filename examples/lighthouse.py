"""torchft's lighthouse, on the port that is given. One replica group is enough for a quorum."""

import signal
import sys

from torchft.coordination import LighthouseServer

server = LighthouseServer(
    bind=f"0.0.0.0:{sys.argv[1]}", min_replicas=1, join_timeout_ms=1000, heartbeat_timeout_ms=2000
)
signal.pause()
