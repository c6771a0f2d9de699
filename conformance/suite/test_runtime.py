"""The calls that kubelet makes at start-up."""

import json
import re
from pathlib import Path

from cri_shim.api import cri_pb2 as api


def test_version_is_one_that_kubelet_accepts(cri):
    response = cri.Version()
    assert response.version == "0.1.0"
    assert response.runtime_api_version == "v1"
    assert response.runtime_name
    assert re.match(r"v?\d+\.\d+", response.runtime_version)


def test_runtime_and_network_are_ready(cri):
    assert cri.is_condition_true("RuntimeReady")
    assert cri.is_condition_true("NetworkReady")


def test_default_handler_is_listed_with_its_features(cri):
    response = cri.Status()
    (default,) = (handler for handler in response.runtime_handlers if handler.name == "")
    assert default.HasField("features")
    assert response.features.supplemental_groups_policy


def test_verbose_status_has_the_configuration(cri):
    assert isinstance(json.loads(cri.Status(verbose=True).info["config"]), dict)


def test_cgroup_driver_is_reported(cri):
    response = cri.RuntimeConfig()
    assert response.HasField("linux")
    assert response.linux.cgroup_driver == api.CGROUPFS or Path("/run/systemd/system").exists()


def test_image_filesystem_exists(cri):
    usage = cri.ImageFsInfo().image_filesystems[0]
    assert Path(usage.fs_id.mountpoint).is_dir()
    assert usage.HasField("used_bytes")
    assert usage.timestamp > 0


def test_request_above_the_default_grpc_limit_is_accepted(cri):
    selector = {"large": "x" * (5 << 20)}
    assert not cri.ListPodSandbox(filter={"label_selector": selector}).items
