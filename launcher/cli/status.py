"""`launch status`"""

import json

from launcher.cli.parsers import Parser
from launcher.client.state import RunState
from launcher.diagnosis.render import short
from launcher.runs.directory import RunDir


def main(arguments: list[str]) -> int:
    parser = Parser("status", run_dir=True)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    run = RunDir.find(options.run)
    state, detail = RunState(run).now()
    events = run.read_events()[0]
    started = [event for event in events if event["event"] == "attempt_started"]
    nodes = started[-1]["nodes"] if started else []
    ranks = sum(node["processes"] for node in nodes)
    if options.json:
        facts = {"state": state, "detail": detail, "attempts": len(started), "world_size": ranks}
        print(json.dumps({"format": 1, "run_dir": str(run.path), **facts}))
        return 0
    print(f"{short(run.path)}: {state}{f': {detail}' if detail else ''}")
    if started:
        hosts = ", ".join(node["host"] for node in nodes[:8]) + ", ..." * (len(nodes) > 8)
        print(f"attempt {started[-1]['attempt']}, {ranks} ranks on {hosts}")
    news = [e for e in events if e["event"] not in ("dumped", "node_joined", "notice")][-1:]
    if state == "running" and news and news[0]["event"] in ("stall", "waiting", "stopping"):
        print(news[0]["message"])
    return 0
