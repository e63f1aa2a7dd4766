"""What runs on each node: the agent, its guard, and the relay by which a client reaches them."""
