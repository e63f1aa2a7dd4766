"""The built-in plugins. They import only what a third party may: see launcher/hookspecs.py."""
