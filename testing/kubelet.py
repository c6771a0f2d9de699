"""A real kubelet that changes nothing outside its node."""

import json
import resource
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from testing import node

# kubelet requires six sysctls that are not namespaced. Regular files are mounted over them, and
# protectKernelDefaults prevents writes. The mounts are in kubelet's mount namespace only, because a
# runtime cannot mount proc in a user namespace while parts of the node's /proc are hidden.
# Without a hugetlb controller huge page sizes are hidden, as CRI-O could not apply their limits.
_ISOLATION_SCRIPT = """
mount --make-rprivate /proc
if [[ -d /sys/kernel/mm/hugepages && ! -d /sys/fs/cgroup/hugetlb ]] &&
  ! grep -qs hugetlb /sys/fs/cgroup/cgroup.controllers; then
  mount --make-private /sys
  mount -t tmpfs tmpfs /sys/kernel/mm/hugepages
fi
for entry in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  echo "${entry#*=}" >"${entry##*/}"
  mount --bind "${entry##*/}" "/proc/sys/${entry%=*}"
done
exec "$@"
"""


class Kubelet:
    """A kubelet process. As a context manager it starts, then stops and removes its mounts."""

    def __init__(
        self,
        name: str,
        address: str,
        socket: Path,
        cluster_directory: Path,
        config: Mapping[str, Any],
    ) -> None:
        """Configure the node `name` at `address`, with the runtime at `socket`.

        `cluster_directory` has the credentials. `config` overrides the default settings.
        """
        self.name = name
        self.address = address
        self.cluster_directory = cluster_directory
        self.directory = node.create_temporary_directory("kubelet")
        self.root = self.directory / "root"
        self.log_path = cluster_directory / f"kubelet-{name}.log"
        self.config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{socket}",
            "authentication": {"x509": {"clientCAFile": f"{cluster_directory}/cert"}},
            "tlsCertFile": f"{cluster_directory}/cert",
            "tlsPrivateKeyFile": f"{cluster_directory}/key",
            "volumePluginDir": f"{self.directory}/plugins",
            "resolvConf": "",
            "failSwapOn": False,
            "failCgroupV1": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "evictionHard": {"memory.available": "100Mi"},
            "imageGCHighThresholdPercent": 100,
            "registryPullQPS": 0,
            "nodeStatusUpdateFrequency": "2s",
            "containerLogMaxSize": "1Mi",
            "containerLogMonitorInterval": "3s",
            **config,
        }

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        for path in reversed(mounts):
            if Path(path).is_relative_to(self.root):
                subprocess.run(["umount", "--lazy", path], capture_output=True)

    def start(self) -> None:
        """Write the configuration and start the process."""
        (self.directory / "config.json").write_text(json.dumps(self.config))
        command = [
            *(
                "unshare",
                "--mount",
                "--propagation",
                "unchanged",
                "bash",
                "-ec",
                _ISOLATION_SCRIPT,
                "-",
            ),
            node.require_executable("kubelet"),
            f"--config={self.directory}/config.json",
            f"--kubeconfig={self.cluster_directory}/kubeconfig",
            f"--root-dir={self.root}",
            f"--hostname-override={self.name}",
            f"--node-ip={self.address}",
        ]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def stop(self) -> None:
        """Kill the process and wait for it."""
        self.process.kill()
        self.process.wait()
