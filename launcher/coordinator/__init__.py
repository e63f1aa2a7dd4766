"""The whole job: membership, heartbeats, merged evidence and restarts. It runs in one agent."""
