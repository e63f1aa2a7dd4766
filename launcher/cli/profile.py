"""`launch profile`"""

import math
import sys
from collections import Counter

from launcher.cli.pages import save_page
from launcher.cli.parsers import Parser
from launcher.client import finding, looking
from launcher.client.run import Run
from launcher.diagnosis import overview, render
from launcher.errors import LaunchError
from launcher.present import flames
from launcher.runs import account
from launcher.worker.ranges import named

_MOST_ON_EACH_SIDE = 8
_LONGEST = 3600


def main(arguments: list[str]) -> int:
    parser = Parser("profile", run_dir=True)
    parser.add_argument("--seconds", type=float, default=10, metavar="N", help="default: 10")
    parser.add_argument("--output", "-o", metavar="FILE", help="default: RUN_DIR/profile.html")
    parser.add_argument("--role", help="or one replica; default: the role with the most ranks")
    options = parser.parse_args(arguments)
    if not 0 < options.seconds <= _LONGEST:
        raise LaunchError(f"--seconds takes a number from 1 to {_LONGEST}. Try 10.")
    run, seconds = Run.open(finding.going_on(options.run)), math.ceil(options.seconds)
    looking.require_running(run)
    name, views = render.short(run.directory.path), looking.views(run) or []
    allowed = looking.gangs_named(run, options.role) if options.role else None
    sizes = Counter(view.gang for view in views if allowed is None or view.gang in allowed)
    gang = max(sizes, key=sizes.__getitem__, default="")
    views = [view for view in views if view.gang == gang]
    slow = (each for each in account.current_stragglers(run.events()) if each.gang == gang)
    known = [rank for each in slow for rank in each.ranks]
    suspects = known or overview.suspects(views)
    others = [view.rank for view in views if view.rank not in suspects and view.cpu is not None]
    rest = others[:: math.ceil(len(others) / _MOST_ON_EACH_SIDE) or 1]
    chosen = [*suspects[:_MOST_ON_EACH_SIDE], *rest]
    if chosen:
        print(f"launch: sampling {named(chosen)} for {seconds} s", file=sys.stderr)
    if not (profiles := chosen and looking.profiles(run, chosen, seconds, gang)):
        raise LaunchError(f"{name} has no ranks that answer. See `launch status`.")
    if not any(profile.stacks for profile in profiles):
        raise LaunchError(f"rank {profiles[0].rank} cannot be sampled: {profiles[0].problem}.")
    page = flames.page(name, seconds, profiles, suspects, are_stragglers=bool(known))
    print(render.short(save_page(page, run.directory, "profile.html", options.output)))
    return 0
