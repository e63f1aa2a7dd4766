"""The typed schema, and how YAML and overrides become an instance of it."""
