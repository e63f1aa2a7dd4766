"""Turn the files that are to be sent into a tar file, whose members have their whole paths."""

import os
import stat
import tarfile
from collections.abc import Iterator

from launcher.errors import LaunchError
from launcher.shipping.gathering import cannot_send
from launcher.shipping.pieces import LARGEST_PIECE
from launcher.shipping.selection import Member, Selection


def as_tar(selection: Selection) -> Iterator[bytes]:
    """A file's contents come apart from its header, so they do not vary with its name or time."""
    for member in selection.members():
        try:
            yield from _one(member)
        except OSError as error:
            raise cannot_send(member.name, error) from None
    yield bytes(2 * tarfile.BLOCKSIZE)


def _one(member: Member) -> Iterator[bytes]:
    status = os.lstat(member.source)
    header = tarfile.TarInfo(str(member.name).lstrip("/"))
    header.mode, header.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
    if member.link:
        header.type, header.linkname = tarfile.SYMTYPE, member.link
    elif stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
    elif stat.S_ISREG(status.st_mode):
        header.size = status.st_size
    else:
        raise _has_changed(member)
    yield header.tobuf()
    if header.size:
        yield from _contents(member, header.size)


def _contents(member: Member, size: int) -> Iterator[bytes]:
    with open(member.source, "rb") as file:
        for offset in range(0, size, LARGEST_PIECE):
            wanted = min(LARGEST_PIECE, size - offset)
            data = file.read(wanted)
            if len(data) < wanted:
                raise _has_changed(member)
            yield data + bytes(-wanted % tarfile.BLOCKSIZE)


def _has_changed(member: Member) -> LaunchError:
    return LaunchError(
        f"cannot send {member.name} to the nodes: it changed while it was being read. Try again, "
        "or list it in .launchignore."
    )
