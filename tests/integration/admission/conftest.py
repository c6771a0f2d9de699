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
    """A gate and an audit log, configured by the text of an `[admission]` section."""

    def __init__(self, folder, toml):
        settings = msgspec.convert(
            tomllib.loads(toml), AdmissionConfig, dec_hook=lambda _, text: Path(text)
        )
        self.config = Config(root=folder / "root", state=folder / "state", admission=settings)
        self.audit_log_path = settings.audit.path or self.config.root / "audit.log"
        self.images = {}
        self.audit = AuditLog(self.config)
        self.controller = AdmissionController(
            self.config, self.audit, lambda image, *_: self.images[image]
        )

    def read_audit_records(self):
        return [json.loads(line) for line in self.audit_log_path.read_text().splitlines()]


@pytest.fixture
async def policy(tmp_path):
    made = []

    def make(toml=""):
        made.append(AdmissionHarness(tmp_path, toml))
        return made[-1]

    yield make
    for each in made:
        await each.audit.close()
