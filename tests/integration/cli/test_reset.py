"""`cri-shim reset`."""

import pytest

from testing import leaks, node


@pytest.mark.parametrize("network", ["bridge", "cni"])
def test_reset_removes_all_daemon_resources(run_cli, daemon, network):
    instance = daemon(
        start=False, network=network, toml='bridge = {name = "reset0", ranges = ["10.86.0.0/24"]}'
    )
    initial_resources = leaks.snapshot_resources()
    initial_tables = node.run_command("nft", "list", "tables", "inet")
    cri = instance.start().cri
    cri.pull_image()
    cri.start_container(
        cri.run_default_pod(
            port_mappings=[{"host_port": node.find_free_port(), "container_port": 80}]
        )
    )
    cri.start_container(cri.run_default_pod(linux={"cgroup_parent": "", "security_context": None}))
    assert "already running" in run_cli("reset", "--yes", flags_from=instance, expected_status=1)
    instance.kill()
    run_cli("reset", flags_from=instance, input="n\n", expected_status=1)
    assert instance.list_helper_processes()

    assert "Pods removed: 2" in run_cli("reset", "--yes", flags_from=instance)
    cri.pod_ids.clear()
    shared = {
        "mount /run/netns",
        f"link {instance.cni_bridge}",
    }  # with ip-netns, and with the plugins
    assert leaks.snapshot_resources() - shared <= initial_resources
    assert node.run_command("nft", "list", "tables", "inet") == initial_tables
    assert not (
        instance.root.exists()
        or instance.state.exists()
        or list(instance.socket.parent.glob(f"{instance.socket.name}*"))
    )


@pytest.mark.slow
def test_reset_removes_pulled_profiles(run_cli, daemon, registry):
    instance = daemon(pull=False)
    reference = registry.push_seccomp_profile("profile", {"defaultAction": "SCMP_ACT_LOG"})
    instance.cri.PullSecurityProfile(image={"image": reference}, profile_kind="Seccomp")
    instance.stop()
    run_cli("reset", "--yes", flags_from=instance)
    assert not instance.root.exists()
    assert not instance.start().cri.ListSecurityProfiles().profiles


def test_reset_keeps_foreign_files(run_cli, daemon):
    instance = daemon(start=False)
    (instance.root / "images").mkdir(parents=True)
    assert "Nothing to remove" in run_cli("reset", "--yes", flags_from=instance)
    assert (instance.root / "images").exists()
    (instance.root / "images").rmdir()
    foreign_paths = [
        instance.root / name for name in ("audit.logic", "reserved", "state.dbx", "thesis")
    ]
    instance.state.mkdir()
    for path in [*foreign_paths, instance.state / "bootstrap"]:
        path.touch()
    instance.start().stop()
    assert "as not cri-shim's: bootstrap" in run_cli("reset", "--yes", flags_from=instance)
    assert sorted(instance.root.iterdir()) == foreign_paths


@pytest.mark.parametrize(
    ("flag", "name"),
    [("root", "images"), ("root", "containers"), ("root", "pods"), ("state", "pods")],
)
def test_directory_with_foreign_data_is_rejected_unchanged(run_cli, daemon, flag, name):
    instance = daemon(start=False)
    directory = getattr(instance, flag)
    (directory / name).mkdir(parents=True)
    (directory / name / "data").touch()
    assert f"{directory} is not cri-shim's, but already contains {name}" in run_cli(
        "serve", flags_from=instance, expected_status=1, timeout=60
    )
    assert sorted(directory.rglob("*")) == [directory / name, directory / name / "data"]


def test_daemon_starts_after_database_is_moved(daemon):
    instance = daemon()
    instance.stop()
    (instance.root / "state.db").rename(instance.root / "damaged")
    assert instance.start().cri.pull_image()


def test_reset_clears_shared_root_and_state_directory(run_cli, daemon):
    instance = daemon(start=False)
    instance.flags = [*instance.flags, "--state", instance.root]
    instance.start().stop()
    assert "Kept" not in run_cli("reset", "--yes", flags_from=instance)
    assert not instance.root.exists()
