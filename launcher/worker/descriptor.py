"""A descriptor of ours, inside a program that may close it.

Programs close descriptors that they did not open, and are then given those numbers for their own
files. So ours have high numbers, are checked before each use, and are opened again when lost.
"""

import os

from .kernel import move_up


class Descriptor:
    def __init__(self, fd: int) -> None:
        self.number = move_up(fd)
        self._opened = os.fstat(self.number)

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._opened)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.number)
