"""Create a job's objects through a kubectl that can fail at any call.

A `create` that fails may have made any of its objects. So all of them get a label that is new for
each submission. It tells ours from any that had the same names before, both when we try again and
when we give up and remove them.
"""

import json
import secrets

from launcher.hookspecs import LaunchError, Unconfirmed

from . import manifest
from .kubectl import Kubectl, Reply, tries
from .patching import Object

_SUBMISSION = "launch/submission"
_NAME_AND_UID = '{{.kind}}/{{.metadata.name}} {{.metadata.uid}}{{"\\n"}}'
_FOR_AN_ANSWER = 30
_SLOWEST_UPLOAD = 40_000
"""Bytes in a second."""


def create(kubectl: Kubectl, objects: list[Object]) -> dict[str, str]:
    """Create the objects, the Jobs last and in their order. Returns each Job's uid, by its name.

    If it raises LaunchError, none of them is left, unless that is an Unconfirmed.
    """
    creation = _Creation(kubectl)
    jobs = [each for each in objects if each["kind"] == "Job"]
    try:
        # kubectl goes on after an object has failed, and a Job must not exist without the rest.
        creation.create([each for each in objects if each not in jobs])
        creation.create(jobs)
    except LaunchError as error:
        if left := creation.take_back():
            raise Unconfirmed(f"{error}{left}") from None
        raise
    except KeyboardInterrupt:
        creation.take_back()
        raise
    return {job["metadata"]["name"]: creation.uids[_key(job)] for job in jobs}


def is_granted(kubectl: Kubectl, claim: Object) -> bool:
    """Whether this user may make that claim, and the cluster has a default class of storage."""
    output = "-o=jsonpath={.spec.storageClassName}"
    reply = kubectl.insist("create", "--dry-run=server", "-f", "-", output, text=json.dumps(claim))
    return reply.is_ok and bool(reply.out.strip())


def adopt(kubectl: Kubectl, job: Object, uid: str, has_a_claim: bool = False) -> Reply:
    """Have the cluster remove a job's Service and Secrets when no Job that uses them is left."""
    name = job["metadata"]["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    # A strategic patch merges owners by uid. So it can be repeated, and a Secret that a sweep
    # shares keeps its other owners.
    patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
    service = job["metadata"]["labels"].get(manifest.LABEL, name)
    owned = [f"service/{service}", *(f"secret/{each}" for each in manifest.secrets_of(job))]
    if has_a_claim:
        owned.append(f"persistentvolumeclaim/{name}")
    return kubectl.insist("patch", *owned, "--type=strategic", "--patch", patch)


def _key(each: Object) -> str:
    return f"{each['kind']}/{each['metadata']['name']}"


class _Creation:
    def __init__(self, kubectl: Kubectl) -> None:
        self.kubectl = kubectl
        self.mark = secrets.token_hex(8)
        self.selector = f"--selector={_SUBMISSION}={self.mark}"
        self.uids: dict[str, str] = {}
        """Of the objects that are known to have been made."""
        self.kinds: set[str] = set()
        """Of those that may have been."""

    def create(self, objects: list[Object]) -> None:
        """Raises LaunchError unless all of them exist and are ours."""
        for _ in tries():
            reply = self._send(self._missing(objects))
            if reply.is_refusal:
                raise LaunchError(
                    f"Kubernetes rejected the job: {reply.complaint.rstrip('.')}. `launch plan` "
                    "with the same arguments shows what was asked for."
                )
            if self._missing(objects) and self._find_ours(objects):
                self._check_names_are_free(self._missing(objects), reply)
            if not self._missing(objects):
                return
        raise LaunchError(f"the job could not be submitted: {reply.complaint.rstrip('.')}.")

    def _missing(self, objects: list[Object]) -> list[Object]:
        return [each for each in objects if _key(each) not in self.uids]

    def _send(self, objects: list[Object]) -> Reply:
        items = []
        for each in objects:
            labels = each["metadata"]["labels"] | {_SUBMISSION: self.mark}
            items.append(each | {"metadata": each["metadata"] | {"labels": labels}})
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        kinds_before = set(self.kinds)
        self.kinds.update(each["kind"] for each in objects)
        output = f"-o=go-template={_NAME_AND_UID}"
        timeout = _FOR_AN_ANSWER + len(text) // _SLOWEST_UPLOAD
        reply = self.kubectl.call("create", "-f", "-", output, text=text, timeout=timeout)
        self._note(reply.out, objects)
        # Someone who may not create objects may not delete them either, and need not be told to.
        refusals = [line for line in reply.err.splitlines() if Reply(False, err=line).is_refusal]
        was_never_sent = "failed to download openapi" in reply.err
        if len(refusals) >= len(objects) or was_never_sent:
            self.kinds = kinds_before
        return reply

    def _find_ours(self, objects: list[Object]) -> bool:
        """Learn which of the objects an earlier try has made. Returns whether that worked."""
        kinds = ",".join(sorted({each["kind"] for each in objects}))
        output = "-o=go-template={{range .items}}" + _NAME_AND_UID + "{{end}}"
        reply = self.kubectl.call("get", kinds, self.selector, output)
        self._note(reply.out, objects)
        return reply.is_ok

    def _note(self, printed: str, objects: list[Object]) -> None:
        keys = {_key(each) for each in objects}
        for line in printed.splitlines(keepends=True):
            key, _, uid = line.partition(" ")
            if key in keys and uid.endswith("\n"):  # a line that was cut short has half a uid
                self.uids[key] = uid.strip()

    def _check_names_are_free(self, missing: list[Object], reply: Reply) -> None:
        for each in missing:
            name, kind = each["metadata"]["name"], each["kind"].lower()
            for line in reply.err.splitlines():
                if f'"{name}" already exists' in line and f": {kind}s" in line:
                    raise LaunchError(
                        f"Kubernetes rejected the job: the {each['kind']} {name} exists already, "
                        "from an earlier run with this run.dir and run.id. Change one of them, or "
                        "remove that run's objects."
                    )

    def take_back(self) -> str:
        """Remove what was made. Returns a sentence for the user if that cannot be proved."""
        if not self.kinds:
            return ""
        words = ("delete", ",".join(sorted(self.kinds)), self.selector)
        if self.kubectl.insist(*words, "--wait=false").is_ok:
            return ""
        what = "Some of its objects may be left."
        if "Job" in self.kinds:
            what = "The Job may exist all the same, and run."
        return f" {what} To remove what there is, run `{self.kubectl.spelt(*words)}`."
