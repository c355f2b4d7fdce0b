"""Runs a function, and every program that it starts, away from the user's files and the network.

It needs no root, no user namespace and no other program:

- paths.py lists what may be read, and landlock.py has the kernel enforce that.
- seccomp.py allows only the system calls in syscalls.toml. None of them reaches a socket.
- supervisor.py answers the few calls that neither of those can judge.
- worker.py is the confined process. It first checks that the confinement works.
- runner.py starts the worker, and kills it and its descendants.
"""
