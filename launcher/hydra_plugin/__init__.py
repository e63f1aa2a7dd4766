"""`hydra/launcher=launch`. See docs/hydra.md."""
