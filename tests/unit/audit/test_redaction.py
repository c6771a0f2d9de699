import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.redaction import redact_text

TARGET = RequestTarget("p1", api.PodSandboxConfig(), "c1", "main")


@pytest.mark.parametrize(
    ("toml", "expected"), [("", ["env"]), ("audit.arguments = true", ["env", "A=x", "true"])]
)
async def test_arguments_are_recorded_only_on_request(create_harness, toml, expected):
    harness = create_harness(toml)
    command = ["env", "A=x", "true"]
    async with harness.audit.record_session("exec", TARGET, command=command):
        pass
    for _ in range(2):
        async with harness.audit.record_exec_sync(TARGET, command):
            pass
    await harness.audit.record_denial("Exec", TARGET, command=command)
    await harness.audit.close()
    recorded = [
        (record["command"], record["argument_count"]) for record in harness.read_audit_records()
    ]
    assert recorded == [(expected, 2)] * 6


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bad name 'me:p@ss@host/app'", "bad name '[redacted]@host/app'"),
        ("http://me:word@proxy:3128", "http://[redacted]@proxy:3128"),
        ("host:5000/app:1.0@sha256:abcd", "host:5000/app:1.0@sha256:abcd"),
        ('exec: "a\\"bcd": not found', 'exec: "[redacted]": not found'),
    ],
)
def test_secrets_and_userinfo_are_redacted(text, expected):
    assert redact_text(text, ['a"bcd', "", "e"]) == expected
