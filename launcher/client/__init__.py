"""The one way to a job for the command line, the Python API and sweeps."""
