"""The same, as a unittest base class."""

import atexit
import functools
import inspect
import os
import unittest
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from launcher.testing.pool import Pools

_Test = TypeVar("_Test", bound=Callable[..., Any])
in_rank = False


@functools.cache
def _pools(file: str) -> "Pools":
    from launcher.testing.pool import Pools

    pools = Pools([file, "-p", "no:cacheprovider"], os.getcwd(), {file})
    atexit.register(pools.close)
    return pools


class DistributedTestCase(unittest.TestCase):
    """Each test method, with setUp and tearDown, runs in `processes` ranks."""

    processes: ClassVar[int | None] = None
    framework: ClassVar[str | None] = None
    recipe: ClassVar[str | None] = None
    overrides: ClassVar[Sequence[str]] = ()
    timeout: ClassVar[float] = 300

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    @staticmethod
    def raises(pattern: str) -> Callable[[_Test], _Test]:
        """Decorates a test that must fail, with a message or verdict that matches."""

        def mark(test: _Test) -> _Test:
            vars(test)["launch_raises"] = pattern
            return test

        return mark

    @classmethod
    def _distributed(cls, method: str) -> dict[str, Any]:
        names = ("processes", "framework", "recipe", "overrides", "timeout")
        raises = getattr(getattr(cls, method, None), "launch_raises", None)
        return {name: getattr(cls, name) for name in names} | {"raises": raises}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not in_rank:  # class fixtures belong to the ranks
            for name in ("setUpClass", "tearDownClass"):
                setattr(cls, name, classmethod(lambda cls: None))

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        if not in_rank:
            name = self._testMethodName

            @functools.wraps(getattr(self, name))  # keeps unittest's skip and expectedFailure marks
            def in_ranks() -> None:
                file = os.path.abspath(inspect.getfile(type(self)))
                test = [file, type(self).__name__, name]
                outcome = _pools(file).run(test, None, (), self._distributed(name))
                if outcome.state == "skipped":
                    self.skipTest(outcome.text.partition("\n")[0].removeprefix("Skipped: "))
                if outcome.state != "passed" and "Unexpected success" not in outcome.text:
                    output = (f"--- {title}\n{text}" for title, text in outcome.output if text)
                    self.fail("\n".join([outcome.text, *output]))

            vars(self).update({name: in_ranks, "setUp": lambda: None, "tearDown": lambda: None})
        return super().run(result)
