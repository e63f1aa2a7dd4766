"""Warm start: import once on each node, then fork the ranks.

`scan` reads the program and lists the steps that are safe to take ahead of it. `template` takes
them, and forks. See docs/warm-start.md.
"""
