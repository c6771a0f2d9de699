"""The two processes that outlive the daemon, and their protocol.

The keeper runs the OCI runtime, writes container logs and reports exits. The reaper is its parent:
a child subreaper that reaps every container, stores a duplicate of each file descriptor that must
stay open, and restarts the keeper. Both are resident on every node, so this package imports little
of the standard library (see `minimal_stdlib`), and imports annotation-only names lazily.
"""
