"""A rank that prints each SIGUSR1 and SIGUSR2 that it gets, and ends once the file `go` exists.

It holds a lock on the file HOST.lock for as long as it lives.
"""

import fcntl
import os
import signal

host = os.environ["MPICTL_NODE"]
signals = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
lock = os.open(f"{host}.lock", os.O_CREAT)
fcntl.flock(lock, fcntl.LOCK_SH)
print(f"{host} ready")
while not os.path.exists("go"):
    got = signal.sigtimedwait(signals, 0.1)
    # Python gives an unfilled result if the process was stopped for the whole wait.
    if got and got.si_signo in signals:
        print(f"{host} {signal.Signals(got.si_signo).name}")
print(f"{host} done")
