"""What is wrong with a job that has not failed. See docs/findings.md.

Each kind is a module with a pure function `find(seen)`. A false alarm is worse than a miss.
"""
