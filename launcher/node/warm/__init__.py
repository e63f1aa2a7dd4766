"""The agent's side of warm start."""
