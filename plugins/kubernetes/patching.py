"""Apply backend.patch to a pod's template, and settle what depends on the result."""

import re
from typing import Any

from launcher.hookspecs import LaunchError

Object = dict[str, Any]

MAIN, RESULTS = "launch", "results"
_VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"


def patched(pod: Object, *patches: Object) -> Object:
    """Keys of a patch other than `metadata` and `spec` are taken to be in `spec`."""
    merged = pod
    for patch in patches:
        inner = {key: value for key, value in patch.items() if key not in pod}
        outer = {key: value for key, value in patch.items() if key in pod}
        merged = _merged(_merged(merged, outer), {"spec": inner})
    main, results = container(merged, MAIN), container(merged, RESULTS)
    # Both run one image and share a pipe, so they need the same user. And a namespace's security
    # policy asks the same of every container.
    for key in ("securityContext", "imagePullPolicy"):
        if key in main:
            results.setdefault(key, main[key])
    _hide_gpus_unless_requested(main)
    _hide_gpus_unless_requested(results)
    return merged


def container(pod: Object, name: str) -> Object:
    """The container of that name in a pod or a template."""
    containers: list[Object] = pod["spec"].get("containers", [])
    for each in containers:
        if isinstance(each, dict) and each.get("name") == name:
            return each
    raise LaunchError(
        f"backend.patch removes the container {name!r}. Write `containers` as a list of mappings, "
        "which are merged into ours."
    )


def _hide_gpus_unless_requested(container: Object) -> None:
    """NVIDIA's runtime shows a CUDA image all the machine's GPUs, those of other pods included,
    unless a device plugin or this variable says otherwise."""
    resources = container.get("resources", {})
    names = [*resources.get("limits", ()), *resources.get("requests", ())]
    # Shared and partitioned GPUs go by many names, and a claim can be for any device.
    if resources.get("claims") or any(re.search("nvidia|gpu", name) for name in names):
        return
    env = container.get("env", [])
    if not any(each.get("name") == _VISIBLE_GPUS for each in env):
        container["env"] = [*env, {"name": _VISIBLE_GPUS, "value": "void"}]


def _merged(ours: Any, theirs: Any) -> Any:
    """As a strategic merge: null removes a key, and lists of named things merge by name. An entry
    without a name in a list of containers is about the first."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = {key: _merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in (ours | both).items() if value is not None}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if not ours or not all(isinstance(each, dict) for each in (*ours, *theirs)):
        return theirs
    by_name = {each.get("name"): each for each in ours}
    for each in theirs:
        name = each.get("name", MAIN if MAIN in by_name and RESULTS in by_name else object())
        by_name[name] = _merged(by_name.get(name), each)
    return list(by_name.values())
