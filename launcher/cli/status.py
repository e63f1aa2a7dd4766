"""`launch status`"""

import json

from launcher.cli.parsers import Parser
from launcher.client.run import Run
from launcher.diagnosis.render import short


def main(arguments: list[str]) -> int:
    parser = Parser("status", run_dir=True)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    run = Run.find(options.run)
    (state, detail), events, path = run.state(), run.events(), run.directory.path
    started = [event for event in events if event["event"] == "attempt_started"]
    nodes = started[-1]["nodes"] if started else []
    ranks = sum(node["processes"] for node in nodes)
    if options.json:
        facts = {"state": state, "detail": detail, "attempts": len(started), "world_size": ranks}
        print(json.dumps({"format": 1, "run_dir": str(path), **facts}))
        return 0
    print(f"{short(path)}: {state}{f': {detail}' if detail else ''}")
    if started:
        hosts = ", ".join(node["host"] for node in nodes[:8])
        if len(nodes) > 8:
            hosts += ", ..."
        print(f"attempt {started[-1]['attempt']}, {ranks} ranks on {hosts}")
    news = [e for e in events if e["event"] not in ("dumped", "node_joined", "notice")][-1:]
    if state == "running" and news and news[0]["event"] in ("stall", "waiting", "stopping"):
        print(news[0]["message"])
    return 0
