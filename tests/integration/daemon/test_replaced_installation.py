"""A daemon whose files are replaced in place, as by `pip install --upgrade`."""

import shutil

import grpc

import cri_shim
from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.images import build_layer
from testing.node import wait_until


def test_daemon_mixes_no_releases_and_restarts_into_the_new_one(daemon, registry, tmp_path):
    package = shutil.copytree(cri_shim.__path__[0], tmp_path / "cri_shim")
    init_file = package / "__init__.py"
    source = init_file.read_text()
    shim = daemon(runtime="crun", env={"PYTHONPATH": str(tmp_path)}, toml="pull.idle_seconds = 0")
    cri = shim.cri
    container = cri.start_container(cri.run_default_pod())
    image = registry.push_image("upgrade", [build_layer({"file": "text"})])

    init_file.write_text("raise ImportError('the installation is incomplete')")
    with assert_rpc_error(grpc.StatusCode.UNAVAILABLE, "were replaced or deleted"):
        cri.ListMetricDescriptors()  # a lazy import
    with assert_rpc_error(grpc.StatusCode.UNAVAILABLE, "were replaced or deleted"):
        cri.pull_image(image)  # a new worker
    assert cri.exec_shell(container, "echo loaded").strip() == "loaded"
    assert cri.Version().runtime_version == cri_shim.__version__

    shim.config.write_text("misspelled_key = 1")
    init_file.write_text(source.replace(cri_shim.__version__, "99.0.0"))
    wait_until(lambda: "misspelled_key" in shim.log, "the configuration's error")
    assert cri.Version().runtime_version == cri_shim.__version__

    shim.config.write_text(shim.toml)
    wait_until(lambda: shim.log.count('"serving"') == 2, "the restart")
    wait_until(cri.is_serving, "a connection")
    assert shim.is_running
    assert cri.Version().runtime_version == "99.0.0"
    assert cri.get_container_status(container).state == api.CONTAINER_RUNNING
    assert cri.ListMetricDescriptors().descriptors
    assert cri.pull_image(image)
