"""What runs inside ranks. Standard library only, and relative imports only: the ranks' Python may
not have us installed, so boot/sitecustomize.py loads this package by path, under another name."""
