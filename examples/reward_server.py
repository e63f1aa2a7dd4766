"""Score lists of numbers over HTTP: the nearer a number is to 3, the higher its reward."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Scorer(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        samples = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([-abs(each - 3) for each in samples]).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


ThreadingHTTPServer(("", int(sys.argv[1])), Scorer).serve_forever()
