"""A server and a client that can be made to misbehave, and a job that has them as two roles."""

SERVER = """
import os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
FAULT = os.environ.get("SERVER") if os.environ["LAUNCH_ATTEMPT"] == "0" else None
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/work":
            os.write(1, b"working\\n")  # In one piece: two threads' prints can mix.
            if FAULT == "is killed": os.kill(os.getpid(), 9)
            if FAULT == "exits": os._exit(0)
            if FAULT == "eats memory": b"x" * 2**30
            if FAULT == "wedges": time.sleep(600)  # wedges
            if FAULT == "crashes": server.has_failed = True; self.connection.shutdown(2); return
        self.send_response(200), self.end_headers(), self.wfile.write(b"answer")
    def log_message(self, *_): pass
class Server(ThreadingHTTPServer):
    has_failed = False
    def service_actions(self):
        if self.has_failed: raise ValueError("bad weights")  # crashes
print("loading")
if FAULT == "never gets ready": time.sleep(600)  # never gets ready
if FAULT == "dies early": 1 / 0  # dies early
server = Server(("", int(sys.argv[1])), Handler)
print("listening")
server.serve_forever(0.1)
"""
CLIENT = """
import http.client, os, sys, time
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", "/work")
print(connection.getresponse().read().decode())  # asks
if os.environ.get("CLIENT") == "raises": raise KeyError("batch")  # raises
while os.environ.get("CLIENT") == "waits" and not os.path.exists("go"): time.sleep(0.02)
"""
JOB = """
framework: none
roles:
  server:
    service: true
    ports: [http]
    ready: {port: http, path: /health}
    job: {command: [server.py, "${port:http}"]}
  trainer:
    after: [server]
    topology: {processes_per_node: 2}
    job: {command: [client.py, "${address:server.http}"]}
"""


def two_roles(launch):
    """Returns the job's file."""
    launch.write("server.py", SERVER), launch.write("client.py", CLIENT)
    return launch.write("job.yaml", JOB)


def log(run, gang, rank=0, attempt=0):
    path = run.dir / f"attempt_{attempt}/{gang}/{rank}/stdout.log"
    return path.read_text() if path.exists() else ""


def pids(run):
    """The latest of each gang's first rank."""
    return {e["gang"]: e["pids"]["0"] for e in run.events("ranks_started") if "0" in e["pids"]}


def check_across_nodes(launch, backend):
    """The server's own setup gives it a node of its own, and has it killed. It is blamed, and both
    roles restart."""
    words = ["roles.server.backend.setup=['export SERVER=\"is killed\"']", "restart.max=1"]
    run = launch(two_roles(launch), *backend, *words)
    (failed,) = (e for e in run.events("attempt_ended") if e["message"])
    assert (failed["cause"]["role"], failed["cause"]["kind"]) == ("server", "signal")
    nodes = {e.get("gang"): e["nodes"][0]["id"] for e in run.events("attempt_started")}
    assert nodes["server"] != nodes["trainer"]
    assert [log(run, "trainer", rank, attempt=1) for rank in (0, 1)] == ["answer\n"] * 2
