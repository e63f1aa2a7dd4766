"""Everything that a job decides about nodes, attempts and clocks. No socket, clock or file.

Each node has a `NodeState`, whose `step` takes one input and returns effects (`effects.py`). The
node that coordinates also has a `Coordinator` inside it, which leads a `JobState`. Each has its
states, and a table of what may follow which, in the file that is named beside it.

`cluster/` is about who is here and who coordinates, and knows nothing of ranks:

    node.py, cluster/states.py       one node: follow a coordinator, or find the next, or be it
    cluster/search.py, stranded.py   ask other nodes who coordinates, and for how long
    cluster/coordinator.py, phases.py    be elected, admit nodes, keep time, give out the report
    cluster/members.py               who is in the job, and in which order
    cluster/majority.py              whether the coordinator speaks for the job; whom to wait out
    cluster/gathering.py             wait until there are enough nodes

`gang/` is about ranks that start and stop together, and knows nothing of elections:

    gang/attempt.py                  watch one gang's attempt until it has an outcome
    gang/stalls.py, pace.py          ranks that stand still, or are slow
    gang/own.py                      a node's own ranks

These join the two:

    job.py, stages.py                start an attempt, and decide what comes next
    muster.py, health.py             choose its nodes, and leave out bad ones
    restarts.py                      whether, and when, to try again
    causes.py, journal.py, rules.py  verdicts about nodes; events; the config

docs/architecture.md says why there are never two live attempts.
"""
