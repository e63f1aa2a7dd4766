"""Everything that a job decides about nodes, attempts and clocks. No socket, clock or file.

Each node has a `NodeState`, whose `step` takes one input and returns effects (`effects.py`). The
node that coordinates also has a `JobState` inside it. Read them in this order:

    node.py                 one node: follow a coordinator, and stop its ranks when that is lost
    cluster/search.py       ask other nodes who coordinates
    cluster/stranded.py     how long a node without a coordinator keeps trying
    job.py, phases.py       the coordinator: gather nodes, start an attempt, decide what is next
    cluster/gathering.py    wait until there are enough nodes
    cluster/members.py      who is in the job, and in which order
    cluster/majority.py     whether the coordinator speaks for the job, and whom it must wait out
    cluster/health.py       which nodes are left out
    gang/attempt.py         watch one attempt until it has an outcome
    gang/stalls.py, pace.py ranks that stand still, or are slow
    gang/restarts.py        whether, and when, to try again
    causes.py, journal.py, rules.py    verdicts about nodes; events; the config

docs/architecture.md says why there are never two live attempts.
"""
