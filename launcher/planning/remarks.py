"""What the nodes will lack, as only the client can know. It is said once for a whole sweep."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from launcher.model.job import Job
from launcher.model.shipment import Shipment
from launcher.model.values import PLACEHOLDER
from launcher.shipping import variables

_MOST_NAMED = 8


def remarks(jobs: Sequence[Job], environ: Mapping[str, str]) -> list[str]:
    """Lines for the console, and for `launch plan`. They have no variable's value."""
    shipments = [job.shipment for job in jobs if job.shipment]
    if not shipments:
        return []
    cwd = jobs[0].config.job.cwd
    return [
        *_about_files(shipments, cwd),
        *_about_listed_files(jobs),
        *_about_the_run_directory(jobs),
        *_about_paths(shipments),
        *_about_packages(shipments),
        *_about_variables([job for job in jobs if job.shipment], environ),
    ]


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MOST_NAMED])
    if len(distinct) > _MOST_NAMED:
        return f"{text} and {len(distinct) - _MOST_NAMED} more"
    return text


def _about_files(shipments: Sequence[Shipment], cwd: str) -> Iterator[str]:
    left_out = [each for shipment in shipments for each in shipment.left_out]
    for home in dict.fromkeys(each.path for each in left_out if each.reason == "home"):
        yield (
            f"{home} is not sent as a project, because it holds your home folder. Only the script "
            "and what job.send lists are sent from it. Give the project a folder of its own"
        )
    credentials = [each.path for each in left_out if each.reason == "credential"]
    if names := _listed(path.removeprefix(f"{cwd}/") for path in credentials):
        yield (
            f"not sent, because they look like credentials: {names}. To send one, list it in "
            "job.send; to hear no more of it, in .launchignore"
        )


def _about_listed_files(jobs: Sequence[Job]) -> Iterator[str]:
    if any(job.config.job.send and job.shipment and not job.shipment.roots for job in jobs):
        yield "job.send has no effect, because backend.max_code_mb=0 sends nothing"


def _about_the_run_directory(jobs: Sequence[Job]) -> Iterator[str]:
    for job in jobs:
        if job.resumed or not job.shipment or not os.path.isdir(job.run_dir):
            continue
        there = sorted(name for name in os.listdir(job.run_dir) if not name.startswith("."))
        if there:
            yield (
                f"already in {job.run_dir}, and not in the nodes' $LAUNCH_RUN_DIR: "
                f"{_listed(there)}. If the ranks read them, put them in the project or in job.send"
            )


def _about_paths(shipments: Sequence[Shipment]) -> Iterator[str]:
    named = [each for shipment in shipments for each in shipment.named if not each.sent_as]
    unsent = [PLACEHOLDER.sub(r"${\1}", each.written) for each in named]
    if names := _listed(path for path in unsent if os.path.isabs(path)):
        yield (
            f"not sent whole, so the ranks use their node's own: {names}. What they write there "
            "stays on that node. For output, use a relative path, or ${run_dir} in job.args"
        )
    if names := _listed(path for path in unsent if not os.path.isabs(path)):
        yield (
            f"named by the job, but not sent whole: {names}. If the ranks read from there, list it "
            "in job.send, or give the whole path of the nodes' own copy"
        )


def _about_packages(shipments: Sequence[Shipment]) -> Iterator[str]:
    unsent = [each for shipment in shipments for each in shipment.imports.unsent]
    if names := _listed(f"{each.name} ({each.path})" for each in unsent):
        yield (
            f"imported here from outside the project, and not sent: {names}. The ranks use what "
            "their node has installed. To use yours, list its folder in job.send"
        )


def _about_variables(jobs: Sequence[Job], environ: Mapping[str, str]) -> Iterator[str]:
    behind = [name for job in jobs for name in variables.left_behind(job.config, environ)]
    if behind:
        wanted = dict.fromkeys([*jobs[0].config.job.forward_env, *behind])
        yield (
            f"set here, but not passed to the ranks: {_listed(behind)}. To pass them without "
            f"storing them, add 'job.forward_env=[{','.join(wanted)}]'"
        )
    unset = (name for job in jobs for name in variables.not_set(job.config.job, environ))
    if names := _listed(unset):
        yield f"in job.forward_env, but not set here: {names}"
