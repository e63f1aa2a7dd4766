"""How far a transfer has come. One thread writes it, and another shows it."""


class Progress:
    def __init__(self) -> None:
        self.verb = ""
        """Such as "fetching". Empty while there is nothing to show."""
        self.done = self.total = 0

    def begin(self, verb: str, total: int) -> None:
        self.done, self.total, self.verb = 0, total, verb

    def add(self, size: int) -> None:
        self.done += size

    def end(self) -> None:
        self.verb = ""
