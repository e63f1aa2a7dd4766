"""Run `control` over real connections and clocks, in a thread of the agent."""
