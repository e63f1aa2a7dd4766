"""Bring a job's own files home from its nodes, and send them back when it is resumed."""
