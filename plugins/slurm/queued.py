"""Follow a job that was given to sbatch.

A job is recognised by its script and not by its id, because an id means another job on another
cluster, and is not known at all if the client was killed while it waited for sbatch.
"""

import re
import time
from pathlib import Path

from launcher.hookspecs import Status, Submission

from . import cluster, commands, files
from .cluster import Cluster
from .handle import Handle
from .queue import Listing, Queues, Row
from .script import UNSEEN

_PENDING = (
    "PENDING", "CONFIGURING", "EXPEDITING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED",
    "RESV_DEL_HOLD", "REVOKED", "SPECIAL_EXIT",
)  # fmt: skip
_PLAIN_REASONS = {
    "REVOKED": "it has been moved to another cluster of the federation",
    "SPECIAL_EXIT": "it was requeued and held; `scontrol release` lets it run",
}
_ENDINGS = {
    "COMPLETED": "start_failed",
    "FAILED": "start_failed",
    "BOOT_FAIL": "start_failed",
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_lost",
    "OUT_OF_MEMORY": "out_of_memory",
}


class QueuedJob(Submission):
    def __init__(self, known: Handle, queues: Queues, detached: bool = False) -> None:
        self.handle, self.detached = known.dump(), detached
        self._known = known
        self._queues = [queues[each.choice] for each in known.clusters]
        self._log = Path(known.folder, files.LOG)
        self._is_being_submitted = known.is_being_submitted()
        self._submitted_by = time.monotonic()
        """A listing from before this may lack the job only because it had yet to be submitted."""
        self._has_been_listed = False
        self._judged: list[Listing] | None = None
        """The listings from which `_status` follows."""
        self._status = Status("unknown")
        self._id, self.label = "", "the Slurm job"
        if known.job_id:
            self._name(known.job_id, known.clusters[0].choice)
        for queue in self._queues:
            queue.expect_a_change()

    def poll(self, soon: bool) -> Status:
        # Looked at before squeue is asked, or the client could submit and exit in between.
        if self._is_being_submitted and not self._known.is_being_submitted():
            self._is_being_submitted, self._submitted_by = False, time.monotonic()
        listings = self._listings(soon)
        if listings != self._judged:
            self._judged, self._status = listings, self._judge(listings)
        return self._status

    def cancel(self) -> None:
        for row in self._rows(self._listings(soon=True)):
            if row.state not in _ENDINGS:
                self._has_been_listed = True
                commands.call("scancel", *cluster.flags(row.choice), row.id)
        for queue in self._queues:
            queue.expect_a_change()

    def _name(self, job_id: str, choice: str) -> None:
        self._id, self.label = job_id, f"Slurm job {job_id}"
        if choice:
            self.label += f" on {choice}"

    def _listings(self, soon: bool) -> list[Listing]:
        listings = []
        for queue in self._queues:
            listing = queue.listing(soon)
            if self._id not in listing.ids:
                listing = queue.listing(soon, not_before=self._submitted_by)
            listings.append(listing)
        return listings

    def _rows(self, listings: list[Listing]) -> list[Row]:
        """There are two if an sbatch that timed out took effect after it had been repeated."""
        rows = []
        for listing in listings:
            rows += listing.find(self._known.scripts)
        return rows

    def _judge(self, listings: list[Listing]) -> Status:
        rows = self._rows(listings)
        if rows:
            self._has_been_listed = True
            row = max(rows, key=self._relevance)
            self._name(row.id, row.choice)
            return self._status_of(row)
        if self._is_being_submitted and not self._id:
            return Status("pending", "`launch` has yet to submit it")
        if not listings:
            return Status("unknown", "sbatch may have given it to any cluster")
        for listing, given_to in zip(listings, self._known.clusters, strict=True):
            if doubt := self._doubt_about_its_absence(listing, given_to):
                return Status("unknown", doubt)
        return self._gone()

    def _relevance(self, row: Row) -> tuple[bool, bool, bool]:
        return row.state not in _ENDINGS, row.state not in _PENDING, row.id == self._id

    def _status_of(self, row: Row) -> Status:
        if row.state in _PENDING:
            reason = "" if row.reason == "None" else row.reason
            return Status("pending", _PLAIN_REASONS.get(row.state, reason))
        if row.state in _ENDINGS:
            if row.state == "FAILED" and self._could_not_see_its_files(row):
                reason = (
                    f"the nodes of {self.label} cannot see the run directory. Set run.root to a "
                    "folder on a file system that they share with this machine"
                )
                return Status("ended", reason, "start_failed")
            return self._ended(f"ended as {row.state}", _ENDINGS[row.state])
        # COMPLETING alone proves nothing: a job looks the same while its ranks are being stopped,
        # and on its way back into the queue. But an epilog can take minutes, so the script says
        # when only that is left.
        if row.state == "COMPLETING":
            if code := files.read_end(Path(self._known.folder, files.FINISHED)).strip():
                return self._ended(f"exited with code {code}", "start_failed")
        return Status("running")

    def _could_not_see_its_files(self, row: Row) -> bool:
        if files.read_end(self._log):
            return False
        reply = commands.call("scontrol", *cluster.flags(row.choice), "show", "job", row.id)
        return commands.job_fields(reply).get("ExitCode") == f"{UNSEEN}:0"

    def _ended(self, how: str, kind: str) -> Status:
        reason = f"{self.label} {how} and left no report"
        if said := files.last_words(self._log):
            reason += f": {said}"
        if re.search("oom.kill", said):
            kind = "out_of_memory"
        return Status("ended", reason, kind)

    def _doubt_about_its_absence(self, listing: Listing, given_to: Cluster) -> str | None:
        """Why the job may still exist on `given_to`, although this listing lacks it."""
        if listing.problem:
            return f"squeue cannot ask {given_to}: {listing.problem}"
        if given_to.name:
            if not listing.cluster.name:
                return f"it was given to {given_to}, and scontrol does not say which this one is"
            if not listing.cluster.is_same(given_to):
                return f"it was given to {given_to}, and this machine asks {listing.cluster}"
        elif not self._has_been_listed:
            return "it is not in this queue, and the cluster that got it did not give its name"
        if not self._id:
            return None
        reply = commands.call("scontrol", *cluster.flags(given_to.choice), "show", "job", self._id)
        if commands.denies_the_job(reply):
            return None
        if reply.code:
            return f"scontrol cannot ask {given_to}: {reply.complaint}"
        return f"{given_to} has a job {self._id}, which squeue does not show with this run's script"

    def _gone(self) -> Status:
        """The cluster that was to get the job has no record of it."""
        if files.read_end(self._log):
            return Status("ended", f"{self.label} left no report, and Slurm has forgotten it")
        if not self._id:
            reason = "the job never ran, and Slurm does not have it: it was not submitted"
            return Status("ended", reason, "start_failed")
        # Slurm keeps no record at all of an array's element that is cancelled while it waits.
        return Status("ended", f"{self.label} left the queue without running", "cancelled")
