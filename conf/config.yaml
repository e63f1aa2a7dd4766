# The default choice in each group. Every other default is in launcher/config/schema.py.
defaults:
  - backend: local
  - accelerator: auto
  - framework: auto
  - store: tcp
  - _self_
