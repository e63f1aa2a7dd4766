"""Start, watch and end the processes of an attempt."""
