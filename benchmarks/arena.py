"""The servers, and contenders run against them in processes of their own."""

import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from proofs.processes import process_group

from benchmarks import peers
from benchmarks.servers import postgres
from benchmarks.servers.control import HOST, LATENCY, Control, reset, variable

ROOT = Path(__file__).parent.parent
_PATIENCE = 1_800
# For each row: emails, rows written, payments and posts.
_MADE = {
    "mail": (1, 0, 0, 0),
    "mail_ready": (1, 0, 0, 0),
    "mail_rendered": (1, 0, 0, 0),
    "mail_and_update": (1, 1, 0, 0),
    "update": (0, 1, 0, 0),
    "bill": (0, 2, 1, 0),
    "post": (0, 0, 0, 1),
}
_NEED_POSTGRES = ("dbos_workflow", "dbos_transactions", "bare_sql", "ours_sql")
_SETTINGS = {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'src'}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "EACHTURN_APP": "benchmarks.app",
    "EACHTURN_OWNER_EMAIL": "owner@example.com",
    "EACHTURN_NOTICE_SENDER": "jobs@example.com",
    "EACHTURN_RUNS_TABLE": "RunsTable",
    "EACHTURN_LOG_TABLE": "LogTable",
}


class Arena:
    def __init__(self, environment, scratch, stack):
        self.environment, self.scratch, self._stack = environment, scratch, stack
        self.reports = []

    def control(self, service):
        return Control(service, self.environment)

    def reset(self):
        reset(self.environment)

    def report(self):
        found = {service: self.control(service)("report") for service in LATENCY}
        for service, report in found.items():
            if report["faults"]:
                raise SystemExit(f"The {service} server got a call that it does not serve:\n{report['faults'][0]}")
        return found

    @contextmanager
    def started(self, contender, mode, home, flags=(), **options):
        """Yields the process, and a function that waits for its result. A contender keeps its own files in `home`."""
        output, log = (home / f"{mode}-{options.get('worker', 0)}.{kind}" for kind in ("json", "log"))
        if contender in _NEED_POSTGRES and "POSTGRES_URL" not in self.environment:
            self.environment["POSTGRES_URL"] = self._stack.enter_context(postgres.started(self.environment))
        python = peers.python() if contender in peers.MODULES else sys.executable
        command = [python, *flags, "-m", f"benchmarks.contenders.{contender}", mode, json.dumps(options), output]

        own = {
            # Only the durable SDK's calls to Lambda are checkpoints.
            "durable": {variable("lambda"): self.environment[variable("durable")]},
            "ours_sql": {"EACHTURN_APP": "benchmarks.sql_app"},
        }.get(contender, {})

        def result():
            if process.wait(_PATIENCE):
                self.report()
                raise SystemExit(f"{contender} failed with {options}. Its output ends:\n{log.read_text()[-3000:]}")
            return json.loads(output.read_text())

        with (
            log.open("w") as file,
            process_group(command, env=self.environment | own, cwd=home, stdout=file, stderr=file) as process,
        ):
            yield process, result

    def run(self, contender, mode, home, **options):
        with self.started(contender, mode, home, **options) as (_, result):
            return result()

    def home(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def measure(self, contender, work, rows, workers=1, **options):
        """One timed run. It counts only if every row was handled, and each of its acts made once."""
        self.reset()
        home, options = self.home(), options | {"work": work, "rows": rows}
        each = [{"worker": n, "workers": workers} for n in range(workers)] if workers > 1 else [{}]
        with ExitStack() as stack:
            results = [
                stack.enter_context(self.started(contender, "measure", home, **options, **one))[1] for one in each
            ]
            found, *others = [result() for result in results]
        servers = self.report()
        made = (
            servers["sesv2"]["emailed"],
            servers["dynamodb"]["written"],
            servers["stripe"]["made"],
            servers["api"]["made"],
        )
        twice = sum(servers[service]["duplicates"] for service in ("sesv2", "stripe", "api"))
        expected = tuple(rows * n for n in _MADE.get(work, (0, 0, 0, 0)))
        if work == "push":
            posts = -(-rows // options["batch_size"])
            expected = (0, 0, *(posts * (options["api"] == server) for server in ("stripe", "api")))
        if (found["done"], made, twice) != (rows, expected, 0):
            raise SystemExit(
                f"{contender} was given {options}. It did {found['done']} rows, made {made} and repeated {twice}."
            )
        if options.get("delayed", True):
            self.reports.append(servers)
        cpu = found["cpu"] + sum(other["cpu"] for other in others)
        return found | {"speed": rows / found["wall"], "cpu_per_row": cpu / rows, "servers": servers}


@contextmanager
def opened():
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eachturn-bench-")))
        # Nothing is inherited, so no proxy, profile or real key can reach a contender.
        environment = dict(_SETTINGS, HOME=str(scratch))
        for service in LATENCY:
            with socket.create_server((HOST, 0), backlog=128) as listener:
                command = [sys.executable, "-m", "benchmarks.servers", service, str(listener.fileno())]
                stack.enter_context(process_group(command, env=environment, pass_fds=[listener.fileno()]))
                environment[variable(service)] = f"http://{HOST}:{listener.getsockname()[1]}"
        # A call to any other service stays on loopback too.
        environment["AWS_ENDPOINT_URL"] = environment[variable("aws")]
        environment["EACHTURN_STRIPE_URL"] = environment[variable("stripe")]
        environment["EACHTURN_QUEUE_URL"] = f"{environment[variable('sqs')]}/000000000000/turns"
        yield Arena(environment, scratch, stack)
