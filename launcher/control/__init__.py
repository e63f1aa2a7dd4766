"""Everything that a job decides about nodes, attempts and clocks. No socket, clock or file.

Each node has a `NodeState`, whose `step` takes one input and returns effects (`effects.py`). The
node that coordinates also has a `JobState` inside it. Read them in this order:

    node.py       one node: follow a coordinator, and stop its ranks when that is lost
    search.py     ask other nodes who coordinates
    stranded.py   how long a node without a coordinator keeps trying
    job.py        the coordinator: gather nodes, start an attempt, end it, decide what is next
    phases.py     those of the coordinator
    gathering.py  wait until there are enough nodes
    members.py    who is in the job, and in which order
    majority.py   whether the coordinator speaks for the job, and how long it waits for the missing
    attempt.py    watch one attempt until it has an outcome
    stalls.py, pace.py    ranks that stand still, or are slow
    health.py     which nodes are left out
    restarts.py   whether, and when, to try again
    causes.py, journal.py, rules.py    verdicts about nodes; events; the config

docs/architecture.md says why there are never two live attempts.
"""
