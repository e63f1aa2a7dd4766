"""Where the program that runs on each node is."""

import os
import sys

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
AGENT_COMMAND = (sys.executable, os.path.join(_PACKAGE, "agent", "__main__.py"))
NO_JOB_THERE = 97
"""Its exit code if the run directory that it is given holds no job."""
