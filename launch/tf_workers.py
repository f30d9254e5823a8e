"""Start workers for MultiWorkerMirroredStrategy on this host, each with its TF_CONFIG.

python launch/tf_workers.py 3 train.py ARGS...
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack


def free_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def main():
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    addresses = free_addresses(int(sys.argv[1]))
    workers = []
    try:
        for index in range(len(addresses)):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            environment = {**os.environ, "TF_CONFIG": json.dumps(config)}
            workers.append(subprocess.Popen([sys.executable, *sys.argv[2:]], env=environment))
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(0.1)
        sys.exit(1 if any(statuses) else 0)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    main()
