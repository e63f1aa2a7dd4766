"""The ranks that start and stop together: attempts, stalls and restarts."""
