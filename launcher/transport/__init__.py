"""The carriers that take one protocol, `model/protocol.py`, between a client and a node.

socket.py    to an agent that this process has started
mailbox.py   through a run directory that both can see
command.py   through a command, such as ssh's, that runs the relay on the node
"""
