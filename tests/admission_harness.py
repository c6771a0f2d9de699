"""Helpers and the `create_harness` fixture for admission and audit tests."""

import json
import tomllib
from pathlib import Path

import msgspec
import pytest

from cri_shim.admission.controller import AdmissionController
from cri_shim.audit.log import AuditLog
from cri_shim.config.admission import AdmissionConfig
from cri_shim.config.settings import Config


class AdmissionHarness:
    """An admission controller and an audit log for the TOML of an `[admission]` section."""

    def __init__(self, directory, toml):
        settings = msgspec.convert(
            tomllib.loads(toml), AdmissionConfig, dec_hook=lambda _, text: Path(text)
        )
        self.config = Config(root=directory / "root", state=directory / "state", admission=settings)
        self.audit_log_path = settings.audit.path or self.config.root / "audit.log"
        self.images = {}
        self.audit = AuditLog(self.config)
        self.controller = AdmissionController(
            self.config, self.audit, lambda image, *_: self.images[image]
        )

    def read_audit_records(self):
        return [json.loads(line) for line in self.audit_log_path.read_text().splitlines()]


@pytest.fixture
async def create_harness(tmp_path):
    """A factory of `AdmissionHarness` objects that share one directory."""
    harnesses = []

    def create(toml=""):
        harnesses.append(AdmissionHarness(tmp_path, toml))
        return harnesses[-1]

    yield create
    for harness in harnesses:
        await harness.audit.close()
