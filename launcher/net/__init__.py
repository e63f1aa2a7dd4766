"""Connections between nodes: framing, the handshake, and finding store.endpoint."""
