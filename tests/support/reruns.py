"""`launch --watch` on a cluster."""

import subprocess

RESTS = "watching: save a source file"


def check_a_rerun(launch, backend):
    """A typo is mended on the nodes that the job already has."""
    launch.write(".launchignore", "run*\n.console*\n")
    words = "--watch", *backend, "--", launch.write("t.py", "prnt('typo')")
    run = launch.start(*words, stdin=subprocess.PIPE).until(RESTS)
    launch.write("t.py", "print('mended')")
    run.until(RESTS, 2).process.communicate(b"q")
    first, second = run.wait(0).events("attempt_started")
    assert first["nodes"] == second["nodes"] and run.log(1, attempt=1) == "mended\n"
