"""Run kubectl, which can fail at any call, and read what it prints."""

import dataclasses
import json
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.hookspecs import LaunchError

from .patching import Object

_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5, 3)
"""Between the tries of one call."""
_PATIENCE = 45
"""No try begins later than this after the first has failed."""
_REFUSAL = re.compile(
    r"Error from server \((Forbidden|Invalid|BadRequest|NotFound|RequestEntityTooLarge)\)"
    r'|The \w+ "[^"]*" is invalid'
    r"|admission webhook .* denied the request"
    r"|You must be logged in|asked for the client to provide credentials"
    r"|ValidationError\("
)


def tries() -> Iterator[None]:
    """Yields once for each try at something that may fail for a passing reason, with pauses."""
    yield
    deadline = time.monotonic() + _PATIENCE
    for pause in _PAUSES:
        if time.monotonic() > deadline:
            return
        time.sleep(pause)
        yield


@dataclass(frozen=True)
class Reply:
    is_ok: bool
    out: str = ""
    err: str = ""

    @property
    def complaint(self) -> str:
        """Why the call failed, on one line."""
        lines = self.err.strip().splitlines()
        for number, line in enumerate(lines):
            if _REFUSAL.search(line):
                # An invalid object has its faults listed below.
                faults = [each for each in lines[number + 1 :] if each.startswith("* ")]
                return " ".join([line.strip(), *faults])[:600]
        if not lines:
            return "kubectl failed, and did not say why"
        return lines[-1][:600]

    @property
    def is_refusal(self) -> bool:
        """The cluster has answered no, and would again. After any other failure, the call may or
        may not have had its effect."""
        return not self.is_ok and _REFUSAL.search(self.err) is not None


class NoAnswer(Exception):
    """kubectl has failed, or has printed something other than what was asked for."""


@dataclass(frozen=True)
class Kubectl:
    command: tuple[str, ...]
    server: str = ""
    """The cluster's address when the command was pinned, if a kubeconfig gave one."""

    def call(self, *words: str, text: str = "", timeout: float = 30) -> Reply:
        """One try. The time limit is ours, because with --request-timeout, kubectl in a pod would
        ignore the pod's service account."""
        try:
            done = subprocess.run(
                [*self.command, *words],
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
                start_new_session=True,  # Ctrl-C must not leave it unknown what was created
            )
        except subprocess.TimeoutExpired:
            return Reply(False, err=f"kubectl {words[0]} did not finish in {timeout:g} s")
        except OSError as error:
            return Reply(False, err=f"{self.command[0]}: {error.strerror}")
        return Reply(done.returncode == 0, done.stdout, done.stderr)

    def insist(self, *words: str, text: str = "") -> Reply:
        """Repeat a call until the cluster has given its answer, or the tries run out."""
        for _ in tries():
            reply = self.call(*words, text=text)
            if reply.is_ok or reply.is_refusal or "(AlreadyExists)" in reply.err:
                break
        return reply

    def get(self, kinds: str, *words: str) -> list[Object]:
        """The objects that exist now. It tries once, and raises NoAnswer."""
        reply = self.call("get", kinds, *words, "-o", "json")
        if not reply.is_ok:
            raise NoAnswer(reply.complaint)
        try:
            items = json.loads(reply.out)["items"]
        except (ValueError, KeyError, TypeError):
            items = None
        if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
            raise NoAnswer(f"kubectl printed {reply.out[:80]!r}, which is no list of objects")
        return items

    def spelt(self, *words: str) -> str:
        """A command for the user to run."""
        return shlex.join([*self.command, *words])

    def pinned(self) -> "Kubectl":
        """With the context and the namespace spelt out, as the current ones may change later."""
        for _ in tries():
            try:
                return self._pinned()
            except NoAnswer as error:
                problem = str(error)
            if "cannot locate context" in problem:
                break
        raise LaunchError(
            f"cannot tell which cluster kubectl talks to: {problem}. Check backend.context and "
            f"`{self.spelt('config', 'view', '--minify')}`."
        )

    def current_server(self) -> str:
        """The address that the context has now. It raises NoAnswer."""
        return self._pinned().server

    def _pinned(self) -> "Kubectl":
        reply = self.call("config", "view", "--minify", "-o", "json")
        if "current-context must exist" in reply.err:
            # There is no kubeconfig, as in a pod, whose service account stays the same.
            return dataclasses.replace(self, server="")
        if not reply.is_ok:
            raise NoAnswer(reply.complaint)
        try:
            config = json.loads(reply.out)
            context = config["contexts"][0]
            flags = {
                "--context": context["name"],
                "--namespace": context["context"].get("namespace", "default"),
            }
            clusters = config.get("clusters") or [{"cluster": {}}]
            server = clusters[0]["cluster"].get("server", "")
        except (ValueError, LookupError, TypeError):
            raise NoAnswer(f"kubectl printed {reply.out[:80]!r}, which is no kubeconfig") from None
        given = _flags_in(self.command)
        added = [f"{flag}={value}" for flag, value in flags.items() if flag not in given]
        return Kubectl((*self.command, *added), server)


def _flags_in(command: Sequence[str]) -> set[str]:
    flags = {word.partition("=")[0] for word in command}
    if "-n" in flags:
        flags.add("--namespace")
    return flags
