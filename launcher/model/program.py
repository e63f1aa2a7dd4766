"""Where the program that runs on each node is, and where it finds its job."""

import os
import sys

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
AGENT_COMMAND = (sys.executable, os.path.join(_PACKAGE, "node", "__main__.py"))
NO_JOB_THERE = 97
"""Its exit code if the run directory that it is given holds no job."""
RECORD = ".launch-run"
"""The folder of a run directory in which launch keeps its own files."""
WAY_IN = "relay"
"""The script, in the folder of a start, with which a client reaches a node again."""
NODES_RECORDS = ".records"
"""The folder that has each node's run directory, beside the job's files. See `Workspace`."""
ROLES_HERE = "LAUNCH_ROLES_HERE"
"""The variable by which a node's first script tells it `Config.roles_here`."""
