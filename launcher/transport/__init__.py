"""The carriers that take one protocol between a client and a node."""
