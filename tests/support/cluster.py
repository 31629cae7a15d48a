"""Real NATS servers on loopback, and the workers and agents that use them."""

import asyncio
import contextlib
import json
import subprocess
import time
import urllib.request

from isolarm.cluster.client import ApiRequest, UnreachableError, send_request
from isolarm.config.cluster import ClusterSettings
from support.daemon import Daemon, find_free_port, wait_for
from support.programs import require_program


class NatsServer:
    """A nats-server process. Each port names its host, because the default is every interface."""

    def __init__(self, directory, **options):
        directory.mkdir(parents=True)
        self.directory, self.name, self.process = directory, directory.name, None
        self.address, self._monitoring_address = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
        self.config = {
            "server_name": self.name,
            "listen": self.address,
            "http": self._monitoring_address,
            "jetstream": {"store_dir": directory},
        } | options

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        path = self.directory / "nats.conf"
        path.write_text(json.dumps(self.config, default=str, indent=1))
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                [require_program("nats-server"), "-c", path], stderr=log
            )
        wait_for(lambda: self.get_monitoring_page("varz"), "the server")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get_monitoring_page(self, page):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with contextlib.suppress(OSError):
            return json.load(
                urllib.request.urlopen(f"http://{self._monitoring_address}/{page}", timeout=5)
            )

    def get_streams(self):
        accounts = self.get_monitoring_page("jsz?streams=true").get("account_details", ())
        return {
            stream["name"]: stream
            for account in accounts
            for stream in account.get("stream_detail", ())
        }

    def is_leader(self, stream):
        return self.get_streams()[stream]["cluster"].get("leader") == self.name


def create_three_servers(directory):
    routes = [f"127.0.0.1:{find_free_port()}" for _ in range(3)]
    peers = {"name": "test", "routes": [f"nats://{route}" for route in routes]}
    return [
        NatsServer(directory / f"server-{index}", cluster=peers | {"listen": route})
        for index, route in enumerate(routes)
    ]


class WorkerProcess(Daemon):
    def start(self, wait=True):
        with (self.directory / "out").open("a") as out, (self.directory / "err").open("a") as err:
            command = [*self.command, "worker", "-c", self.config_path]
            self.process = subprocess.Popen(
                command, stdout=out, stderr=err, env=self.env, cwd=self.directory
            )
        if wait:
            self.wait_for(lambda: self.read_events("joined"), "the worker to join")
        return self


class Cluster(contextlib.ExitStack):
    """Starts the servers, and on exit kills them and all workers and agents."""

    poll_interval = 0.1
    """Seconds between status requests, each of which takes some of the notifier's time."""

    def __init__(self, directory, servers, config=None, **section):
        super().__init__()
        self.directory, self.servers, self.workers = directory, servers, []
        self.section = {"servers": [server.address for server in servers]} | section
        self.config = (config or {}) | {"cluster": self.section}
        self.settings = ClusterSettings.model_validate(
            self.section, context={"directory": directory}
        )

    def __enter__(self):
        with contextlib.ExitStack() as started:
            for server in self.servers:
                started.enter_context(server)
            self.push(started.pop_all())
        return self

    def add_worker(self):
        worker = WorkerProcess(self.directory / f"worker-{len(self.workers)}", self.config)
        self.workers.append(self.enter_context(worker))
        return worker.start(wait=False)

    def add_agent(self, name, sources):
        config = {"cluster": self.section | {"agent": name}, "sources": sources}
        agent = Daemon(self.directory / name, config, windows=False)
        return self.enter_context(agent).start(wait=False)

    def list_running_workers(self):
        return [worker for worker in self.workers if worker.process.poll() is None]

    def request_api(self, path, method="GET", body=None):
        """Send an API request as a command would, without the cost of starting a process."""
        request = ApiRequest(method, path, body and json.dumps(body))
        response = asyncio.run(send_request(self.settings, request))
        assert response.status < 400, response.body
        return json.loads(response.body or "null")

    def wait_for_status(self, condition, description):
        def poll_status():
            time.sleep(self.poll_interval)
            with contextlib.suppress(UnreachableError):
                return condition(status := self.request_api("/api/status")) and status

        try:
            return wait_for(poll_status, description, 60)
        except AssertionError as failure:
            logs = (f"{worker.directory.name}:\n{worker.log[-2000:]}" for worker in self.workers)
            raise AssertionError("\n".join([str(failure), *logs])) from None

    def wait_until_balanced(self, windows=None, workers=None):
        """Wait until the workers share the partitions evenly and have scored `windows` windows."""
        pids = sorted(worker.process.pid for worker in workers or self.list_running_workers())

        def is_balanced(status):
            assignments = [worker["partitions"] for worker in status["workers"]]
            return (
                sorted(worker["pid"] for worker in status["workers"]) == pids
                and sorted(index for assigned in assignments for index in assigned)
                == [*range(self.settings.partitions)]
                and max(map(len, assignments)) - min(map(len, assignments)) <= 1
                and windows in (None, sum(worker["scored"] for worker in status["workers"]))
            )

        return self.wait_for_status(is_balanced, f"{len(pids)} workers and {windows} windows")

    def find_notifier(self):
        (pid,) = [
            worker["pid"] for worker in self.wait_until_balanced()["workers"] if worker["notifier"]
        ]
        return next(worker for worker in self.workers if worker.process.pid == pid)
