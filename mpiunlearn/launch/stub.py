"""What the launcher starts in place of a rank: it hands its place in the job to a fork of the template."""

import json
import os
import signal
import socket
import sys


def main() -> None:
    with socket.socket(socket.AF_UNIX) as template:
        template.connect(sys.argv[1])
        # Hydra's link to a rank is an inherited descriptor; Open MPI's is named in the environment.
        socket.send_fds(template, [b"."], [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])
        template.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
        if not template.recv(1):
            # The rank has died, and the launcher should see just that.
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
