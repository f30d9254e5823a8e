"""Start workers for MultiWorkerMirroredStrategy on this host, each with its TF_CONFIG.

python launch/tf_workers.py 3 train.py ARGS...
"""

import json
import os
import socket
import subprocess
import sys
import time


def reserve_port():
    """While this socket is open, the kernel gives its port to no connection, but a worker may listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def main():
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    holders = [reserve_port() for _ in range(int(sys.argv[1]))]
    addresses = [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]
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
