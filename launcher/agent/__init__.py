"""One node: start its ranks, watch them, and leave nothing behind."""
