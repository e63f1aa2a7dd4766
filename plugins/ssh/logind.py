"""Keep a job alive on a host whose logind kills what a login has left running, or say that it dies.

Lingering alone does not help: logind still stops the login's own scope. What it does is keep the
user's service manager running, so that a scope of that manager outlives the login.
"""

import os
import pwd
import shlex
import subprocess

_MARK = "LAUNCH_ENDS_WITH_LOGIN"
_PROPERTIES = (
    "busctl", "--timeout=2", "get-property", "org.freedesktop.login1", "/org/freedesktop/login1",
    "org.freedesktop.login1.Manager",
)  # fmt: skip

LEAVE_THE_LOGIN = f"""\
if [ -n "$XDG_SESSION_ID" ] &&
    {" ".join(_PROPERTIES)} \\
        KillUserProcesses KillOnlyUsers </dev/null 2>/dev/null | grep -qE '^(b true|as [1-9])'
then # logind may kill what this login leaves running
    if [ "$(loginctl show-user "$UID" --property=Linger </dev/null 2>/dev/null)" = Linger=yes ] &&
        systemd-run --user --scope --quiet true </dev/null >/dev/null 2>&1
    then
        export run_dir
        exec systemd-run --user --scope --quiet bash
    fi
    export {_MARK}=1
fi
export -n run_dir
"""
"""Shell to put first in `Route.script`. The bash that it may start reads on from the same stdin."""


def caution() -> str | None:
    """A line for the console if this process belongs to a job, and will die with its ssh login."""
    if _MARK not in os.environ:  # as on the client, even if that was itself reached by ssh
        return None
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
        command = [*_PROPERTIES, "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"]
        said = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5
        ).stdout
        # The lines read like `b true` and `as 2 "ann" "bob"`.
        kills, only, spared = map(shlex.split, said.splitlines())
    except (KeyError, OSError, ValueError, subprocess.TimeoutExpired):
        return None
    if not _is_killed(user, kills == ["b", "true"], only[2:], spared[2:]):
        return None
    return (
        "the job ends if the ssh connection does, because a host's logind kills what a login "
        "leaves running (KillUserProcesses). Run `loginctl enable-linger` on each host and start "
        f"the job again, or have {user} added to KillExcludeUsers in logind.conf"
    )


def _is_killed(user: str, kills: bool, only: list[str], spared: list[str]) -> bool:
    """logind's rule. A list of spared users that is not set looks empty, and spares root."""
    if user in (spared or ["root"]):
        return False
    if only:
        return user in only
    return kills
