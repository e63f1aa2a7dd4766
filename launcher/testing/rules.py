"""How a conformance check fails."""


def expect(kept: object, rule: str) -> None:
    if not kept:
        raise AssertionError(rule)
