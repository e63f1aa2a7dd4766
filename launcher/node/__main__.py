"""The program that runs on each node. It is run by path, so that the user's `launcher.py` in the
working directory cannot be mistaken for us.

    FOLDER       a guard and an agent for the job that is stored there
    -            the same, for a job given on stdin; it ends when stdin closes
    --relay      the node's end of a route, on stdin and stdout
    --agent FDS  the agent itself, with the descriptors that lead to its guard
"""

import gc
import os
import sys


def main() -> int:
    gc.set_threshold(50_000)  # imports, and a crowd of store clients, allocate much and free little
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.realpath(each) != os.path.realpath(folder)]
    packages = os.path.dirname(os.path.dirname(folder))
    copy = os.path.dirname(packages)
    if os.path.exists(f"{copy}/machine"):  # we were shipped, and must win over another version
        sys.path[:0] = [packages, f"{copy}/deps"]
    else:
        sys.path.append(packages)
    if sys.argv[1] == "--agent":
        from launcher.node.agent import serve

        return serve(*map(int, sys.argv[2:]))
    if sys.argv[1] == "--relay":
        from launcher.node import relay

        return relay.serve()
    from launcher.node import here

    if sys.argv[1] == "-":
        return here.guard_for_a_caller()
    return here.guard_a_stored_job(sys.argv[1])


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # someone is waiting, and a plugin's thread must not keep them
