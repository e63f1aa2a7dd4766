"""Why a host could not be used, from what ssh and the host have written to stderr."""

import re

_PLAIN_WORDS = {
    r"HOST IDENTIFICATION HAS CHANGED": "its host key has changed. If you know why, remove the "
    "old one with `ssh-keygen -R`.",
    r"Host key verification failed": "its host key is not known. Log in once with ssh and check "
    "it, or add it to known_hosts.",
    r"Permission denied \(|Too many authentication failures": "it refused your key. Check the "
    "user name, load the key with ssh-add, or install it with ssh-copy-id.",
    r"Could not resolve hostname": "the name does not resolve. Check it, or add it to "
    "~/.ssh/config.",
    r"connect to host .*: (.*)": "it cannot be reached (\\1). Check that it is up, and runs sshd.",
    r"Timeout, server .* not responding|Broken pipe": "the connection was lost.",
    r"[Cc]onnection (to .* )?(closed|reset|timed out)": "the connection was lost.",
    r"bash: (command )?not found|command not found: bash": "it has no bash. Install it there.",
}
_NOT_INTRODUCED = re.compile(r"No \S+ host key is known|Permission denied \(")
_LASTING = (
    # From ssh. A resolver that cannot be reached has other words, except on macOS, whose
    # "nodename nor servname provided" is therefore not here.
    r"^Host key verification failed",
    r"Permission denied \(|Too many authentication failures",
    r"Could not resolve hostname .*: (Name or service not known|No address associated)",
    r"^Unable to negotiate with |^Bad owner or permissions on |[Bb]ad configuration option",
    # From the login shell.
    r"bash: (command )?not found|command not found: bash",
    # From `shipping.route_script`, and the Python that it starts.
    r"^backend\.setup failed with exit code",
    r"^job\.python is .*, and there is no such program",
    r"^there is no python3 on PATH",
    r" is older than Python 3\.\d+\.",
    r"^cannot write to .* Set backend\.folder\.",
    r"^this node has another kind of CPU",
)
# What ssh adds after the line that has the cause, above all when that came from a jump host.
_AFTERMATH = re.compile(
    r"(kex|ssh)_exchange_identification: |Connection closed by UNKNOWN |Disconnected from "
)


def explain(complaint: str, tpu_login: str) -> str | None:
    """The problem and its fix, or None if it is not one that we know.

    `tpu_login` is the gcloud command that logs in to the host, if that is a TPU's worker.
    """
    complaint = complaint.replace("\r", "")
    if "backend.setup failed" in complaint:
        *said, failed = complaint.splitlines()
        return f"{failed}: {' / '.join(said[-3:])}" if said else failed
    if tpu_login and (found := _NOT_INTRODUCED.search(complaint)):
        problem = "its host key is not known" if "host key" in found[0] else "it refused your key"
        return f"{problem}. Log in to all the workers once: `{tpu_login}`."
    for pattern, problem in _PLAIN_WORDS.items():
        if found := re.search(pattern, complaint):
            return found.expand(problem)
    return None


def is_lasting(complaint: str) -> bool:
    """Whether another try would surely fail in the same way.

    Only the last thing said counts. A banner, or a setup line that went on, may have said anything.
    """
    for line in reversed(complaint.splitlines()):
        if line.strip() and not _AFTERMATH.match(line):
            return any(re.search(pattern, line) for pattern in _LASTING)
    return False
