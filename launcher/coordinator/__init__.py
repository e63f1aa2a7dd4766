"""Runs `control` over real connections and clocks, in a thread of every node's agent."""
