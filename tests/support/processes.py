"""The `rollbook` command and Python scripts, as processes."""

import re
import signal
import subprocess
import sys
import textwrap
import time

COMMAND = [sys.executable, "-m", "rollbook_service"]


def rollbook_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=100, **options)


def python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def eventually(condition, seconds=30):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


class ServerProcess:
    def __init__(self, store, *arguments, port=0, **options):
        command = [*COMMAND, "serve", "--store", store, "--port", port, "--http-port", 0, *arguments]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
        line = self.process.stdout.readline()
        found = re.search(r"(grpcs?://\S+:(\d+)),.*(https?://\S+)/metrics", line)
        assert found, f"the server did not start: {line!r}"
        self.url, self.port, self.http_url = found[1], int(found[2]), found[3]

    def stop(self):
        """Drain it, and return its exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
