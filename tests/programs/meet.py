"""Meets the other ranks as PyTorch does: rank 0 listens on the leader's port, and the others connect."""

import os
import socket
import time

rank, size = int(os.environ["MPICTL_RANK"]), int(os.environ["MPICTL_SIZE"])
address, port = os.environ["MPICTL_LEADER_ADDR"], int(os.environ["MPICTL_LEADER_PORT"])
job = os.environ["MPICTL_JOB"].encode()

if rank == 0:
    # Without SO_REUSEADDR, this fails if anything else still has the port.
    with socket.socket() as server:
        server.bind((address, port))
        server.listen()
        for _ in range(1, size):
            with server.accept()[0] as peer:
                peer.sendall(job)
    print("met at", address, port)
else:
    while True:
        try:
            with socket.create_connection((address, port)) as leader:
                assert leader.makefile("rb").read() == job
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
