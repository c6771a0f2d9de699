"""Runs the daemon for a command that needs a temporary one, with the flags in `FLAGS_VARIABLE`."""

import json
import os

from cri_shim.daemon import FLAGS_VARIABLE
from cri_shim.daemon.main import run_daemon_process

run_daemon_process(json.loads(os.environ[FLAGS_VARIABLE]))
