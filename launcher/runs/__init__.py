"""The run directory: its formats, and reading it while it is written. See docs/run-directory.md."""
