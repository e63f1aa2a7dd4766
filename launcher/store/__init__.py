"""Key-value stores with the semantics of torch's, and no need for torch. See docs/nodes.md."""

from launcher.store.base import HashStore, PrefixStore, Store, StoreError, StoreTimeout
from launcher.store.client import TCPStore
from launcher.store.file import FileStore
from launcher.store.urls import Rendezvous, connect, rendezvous

__all__ = [
    "FileStore", "HashStore", "PrefixStore", "Rendezvous", "Store", "StoreError", "StoreTimeout",
    "TCPStore", "connect", "rendezvous",
]  # fmt: skip
