"""A job's own files: listing, merging and moving them. Clients and nodes both use this."""
