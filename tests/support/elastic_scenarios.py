"""Print what `start_processes` does in a set of scenarios: `elastic_scenarios.py MODULE`."""

import importlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def echo(word):
    print(f"{word} out\n", end="", flush=True)  # torch's tee puts its prefix before every piece
    print(word, "err", file=sys.stderr, flush=True)
    return word, os.environ.get("WHO"), os.environ.get("RANK")


def fail(really):
    if really:
        raise ValueError("on purpose")
    time.sleep(600)


def main():
    elastic = importlib.import_module(sys.argv[1])
    seen = {}

    def start(entrypoint, args, method="fork", envs=None, **logs):
        specs = elastic.DefaultLogsSpecs(log_dir=f"logs-{sys.argv[1]}", **logs)
        envs = envs or {rank: {"WHO": f"w{rank}"} for rank in range(len(args))}
        return elastic.start_processes(
            "job", entrypoint, dict(enumerate(args)), envs, specs, start_method=method
        )

    def outcome(context):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(context.wait, period=0.05).result()
        logs = [
            (Path(p).parts[-3:], Path(p).read_text()) if p else ""
            for p in (*result.stdouts.values(), *result.stderrs.values())
        ]
        failures = {
            rank: [
                f.exitcode,
                f.signal_name(),
                f.pid == context.pids()[rank],
                f.timestamp > 0,
                isinstance(f.message, dict) and f.message["message"],
            ]
            for rank, f in result.failures.items()
        }
        context.close()
        return [context.nprocs, result.is_failed(), result.return_values, failures, logs]

    def error(call):
        try:
            return repr(call())
        except Exception as raised:
            return type(raised).__name__

    std = elastic.Std
    for method in ("spawn", "fork", "forkserver"):
        seen[method] = outcome(
            start(
                echo, [("a",), ("b",)], method, redirects={0: std.ALL, 1: std.ERR}, tee={1: std.OUT}
            )
        )
    seen["raises"] = outcome(start(fail, [(False,), (True,)]))
    seen["binary"] = outcome(
        start("sh", [("-c", "echo $WHO $0", n) for n in range(2)], redirects=std.OUT)
    )
    seen["exit"] = outcome(start("sh", [("-c", "exec sleep 600"), ("-c", "exit 3")]))
    seen["signal"] = outcome(start("sh", [("-c", "kill -SEGV $$")]))
    sleeping = start("sleep", [("600",)])
    seen["timeout"] = sleeping.wait(0.1, 0.05)
    sleeping.close()
    seen["closed"] = error(lambda: os.kill(sleeping.pids()[0], 0))
    seen["missing"] = error(lambda: start("no-such-program", [()]))
    seen["ranks"] = error(lambda: start("true", [()], envs={1: {}}))
    seen["file"] = error(lambda: elastic.DefaultLogsSpecs(log_dir=__file__))
    seen["std"] = [
        error(lambda text=text: std.from_str(text))
        for text in ("3", "0:1,1:2", "0:1,", "11", "0:1,1", "1,0:1")
    ]
    seen["map"] = [elastic.to_map(value, 3) for value in (std.OUT, {1: std.ERR})]
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
