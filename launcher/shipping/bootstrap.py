"""The first Python on a node: find or fetch `launch`, and run it. Any Python 3 can read this."""

import glob
import hashlib
import importlib.util
import io
import json
import os
import shutil
import sys
import tarfile


def digest(package: str) -> str:
    found = hashlib.sha256()
    for path in sorted(glob.glob(glob.escape(package) + "/**/*.py", recursive=True)):
        with open(path, "rb") as file:
            found.update(file.read())
    return found.hexdigest()[:16]


def unpack(archive: bytes, folder: str) -> None:
    partial = folder + "." + os.urandom(4).hex()  # other nodes may share this disk
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = lambda member, path: member
        tar.extractall(partial)
    with open(partial + "/machine") as file:
        if file.read() != os.uname().machine:  # the node's own will have to do
            shutil.rmtree(partial + "/deps/psutil")
            shutil.rmtree(partial + "/bin", ignore_errors=True)
    try:
        os.rename(partial, folder)
    except OSError:
        shutil.rmtree(partial)


def fetch(source: "list[str]") -> bytes:
    if source:
        return b"".join(
            open(each, "rb").read() for each in sorted(glob.glob(source[0] + "/agent*"))
        )
    print("\n" + json.dumps({"type": "needsagent"}), flush=True)
    return sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))


def main(wanted: str, folder: str, module: str, *resident: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(sys.executable + " is older than Python 3.10. Name a newer one in job.python.")
    sys.path[:] = filter(None, sys.path)
    spec = importlib.util.find_spec("launcher")
    if not (spec and spec.origin and digest(os.path.dirname(spec.origin)) == wanted):
        copy = os.path.join(os.path.abspath(folder), "agents", wanted + "-" + os.uname().machine)
        try:
            if not os.path.exists(copy):
                os.makedirs(folder, 0o700, exist_ok=True)
                unpack(fetch(list(resident)), copy)
        except OSError as error:
            sys.exit("cannot write to " + folder + " (" + str(error) + "). Set backend.folder.")
        sys.path[:0] = [copy + "/lib", copy + "/deps"]
    if not importlib.util.find_spec("psutil"):
        sys.exit("this node has another kind of CPU, so its Python needs `pip install psutil`.")
    os._exit(importlib.import_module(module).serve(*resident))


if __name__ == "__main__":
    main(*sys.argv[1:])
