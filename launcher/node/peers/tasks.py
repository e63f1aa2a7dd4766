"""Every task belongs to a group, whose scope ends it and sees its exception."""

import contextlib
import sys
from collections.abc import AsyncIterator

if sys.version_info >= (3, 11):
    from asyncio import TaskGroup
else:
    from taskgroup import TaskGroup

__all__ = ["TaskGroup", "background_tasks"]


class _Done(Exception):
    pass


@contextlib.asynccontextmanager
async def background_tasks() -> AsyncIterator[TaskGroup]:
    """A group whose tasks are cancelled when its block ends. The first error is raised as it is."""
    try:
        async with TaskGroup() as group:
            yield group
            raise _Done
    except Exception as errors:
        for error in getattr(errors, "exceptions", [errors]):
            if not isinstance(error, _Done):
                raise error from None
