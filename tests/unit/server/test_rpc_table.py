"""The consistency of the RPC table with the handlers, the admission config and the manual."""

import re
from types import SimpleNamespace
from typing import get_args

import pytest

from cri_shim.api import admin_pb2
from cri_shim.api import cri_pb2 as api
from cri_shim.config.admission import AdmittedRpc
from cri_shim.errors import StartupError
from cri_shim.server import rpc
from cri_shim.server.rpc_table import RPC_TABLE, AdmissionCheck
from testing.node import REPOSITORY_ROOT

ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
ADMIN_RPC_NAMES = [method.name for method in ADMIN_SERVICE.methods]


def create_admin_handler(handler_names):
    implementation = SimpleNamespace(**dict.fromkeys(handler_names, print))
    return rpc.create_service_handler(ADMIN_SERVICE, implementation, admit_request=None)


def test_misspelled_handler_is_a_startup_error():
    with pytest.raises(StartupError, match=r"match no RPC.*ListPuls"):
        create_admin_handler([*ADMIN_RPC_NAMES, "ListPuls"])


def test_missing_handler_is_a_startup_error():
    with pytest.raises(StartupError, match=rf"without a handler.*{ADMIN_RPC_NAMES[0]}"):
        create_admin_handler(ADMIN_RPC_NAMES[1:])


def test_missing_table_row_is_a_startup_error(monkeypatch):
    monkeypatch.delitem(RPC_TABLE, "ListPulls")
    with pytest.raises(StartupError, match=r"without a row.*ListPulls"):
        create_admin_handler(ADMIN_RPC_NAMES)


def test_admitted_rpcs_are_those_that_a_plugin_can_select():
    admitted_names = {
        name
        for name, properties in RPC_TABLE.items()
        if properties.admission not in (None, AdmissionCheck.CONTAINER_MOUNTS)
    }
    assert admitted_names == set(get_args(getattr(AdmittedRpc, "__value__", AdmittedRpc)))


def test_manual_lists_every_cri_rpc():
    services = api.DESCRIPTOR.services_by_name.values()
    rpc_names = [method.name for service in services for method in service.methods]
    manual = (REPOSITORY_ROOT / "docs/rpcs.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(first_cells))) == sorted(rpc_names)
    assert len(rpc_names) == 46
