"""The daemon as `nobody` under RootlessKit, on this kernel. test_rootless.py has the whole node."""

import sys
from pathlib import Path
from shlex import quote

from testing import node

# In a node of its own, since this gives the user the node's cgroups.
RUN_AS_NOBODY_SCRIPT = """
home=$CRI_NODE/home
install -d -o nobody "$home" /run/user/65534
echo nobody:200000:65536 >"$CRI_NODE/ids"
for file in /etc/sub{u,g}id; do mount --bind "$CRI_NODE/ids" $file; done
eval "$1"
cd "$PWD"
for lock in .tools/cache/store-*.lock; do
  install -m 666 /dev/null "$CRI_NODE/${lock##*/}" && mount --bind "$CRI_NODE/${lock##*/}" "$lock"
done
chown -R nobody /sys/fs/cgroup
exec setpriv --reuid 65534 --regid 65534 --clear-groups \
  env -i "PATH=$PATH" "HOME=$home" "CRI_NODE=$home" XDG_RUNTIME_DIR=/run/user/65534 \
  rootlesskit --copy-up=/run --pidns --utsns --ipcns unshare --net bash -ec "$2"
"""
CONFORMANCE_SCRIPT = """
ip link set lo up
cri-shim serve --network bridge --log-level warning &
cri-shim demo --wait
pytest -q -p no:cacheprovider --tb=short --cri="$XDG_RUNTIME_DIR/cri-shim/cri-shim.sock" \
  conformance/suite/test_{images,network}.py -k "upper_layer_overwrites or reach_each_other"
ls "$HOME/.local/share/cri-shim"
"""


def build_mount_commands(*directories):
    """Return commands that expose `directories` to any user, and hide their private parents."""
    homes = set()
    save = []
    restore = []
    for index, directory in enumerate(directories):
        if private := [parent for parent in directory.parents if not parent.stat().st_mode & 1]:
            homes.add(f"mount -t tmpfs -o mode=755 tmpfs {quote(str(private[-1]))}")
            save.append(f"mount --mkdir --bind {quote(str(directory))} /run/saved/{index}")
            restore.append(f"mount --mkdir --bind /run/saved/{index} {quote(str(directory))}")
    return "\n".join([*save, *homes, *restore])


def test_layers_and_the_network_work_in_the_users_directories(registry, monkeypatch):
    monkeypatch.chdir(node.REPOSITORY_ROOT)
    # The virtual environment may reach the interpreter through a link in a home, as with pyenv.
    prefix = Path(sys.base_prefix)
    linked_prefix = Path(sys._base_executable).parents[1]
    directories = {prefix, prefix.resolve(), linked_prefix, node.REPOSITORY_ROOT}
    mounts = build_mount_commands(*sorted(directories))
    output = node.run_command(
        node.NODE_COMMAND, "bash", "-ec", RUN_AS_NOBODY_SCRIPT, "-", mounts, CONFORMANCE_SCRIPT
    )
    assert "2 passed" in output
    assert "state.db" in output
