"""A webhook receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.alerts = []
        self.sinks = {"hook": {"type": "webhook", "url": f"http://127.0.0.1:{self.server_port}/"}}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def get_alerts(self, source):
        return [alert for alert in self.alerts if alert["source"] == source]

    def get_statuses(self, source="app"):
        return [alert["status"] for alert in self.get_alerts(source)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()
        self.server.alerts.append(body["data"])

    def log_message(self, *_):
        pass
