"""Locally built substitutes for the public images that our suites and critest pull."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from testing.images import (
    ARCHITECTURE,
    GROUP,
    PASSWD,
    File,
    build_busybox_layer,
    build_layer,
    collect_executables,
)
from testing.node import run_command

type FixtureImage = tuple[str, list[bytes], dict[str, Any]]

E2E = "e2e-test-images"
STAGING = "k8s-staging-cri-tools"
NGINX_CONFIG = """\
daemon off; pid /var/run/nginx.pid; error_log stderr; user nobody nogroup; events {}
http { access_log off; server { listen %d; location / { return 200 "stand-in\\n"; } } }
"""
PRINT_EUID_SOURCE = """\
#include <stdio.h>
#include <unistd.h>
int main(void) { printf("Effective uid: %d\\n", geteuid()); }
"""


def build_fixture_images() -> Iterator[FixtureImage]:
    """Yield the name, layers and configuration of each fixture image."""
    yield "library/busybox", [build_busybox_layer()], {}
    yield f"{E2E}/busybox:1.29-2", [build_busybox_layer()], {}
    yield f"{E2E}/nonewprivs:1.3", [build_busybox_layer(), _build_setuid_layer()], {"Cmd": ["/nnp"]}
    yield from _build_pause_images()
    yield from _build_web_server_images()
    yield from _build_user_images()
    for name in ("1", "2", "3", "latest", "digest", "tag:test", "tag:all"):
        yield (
            f"{STAGING}/test-image-{name}",
            [build_busybox_layer(), build_layer({name.replace(":", "-"): ""})],
            {},
        )
    for tag in "123":
        yield (
            f"{STAGING}/test-image-tags:{tag}",
            [build_busybox_layer(), build_layer({"tags": ""})],
            {},
        )


def _build_pause_images() -> Iterator[FixtureImage]:
    pause = build_layer({"pause": collect_executables("catatonit")["bin/catatonit"]})
    config = {"Entrypoint": ["/pause", "-P"], "Cmd": [], "User": "65535:65535"}
    for tag in ("3.9", "3.10", "3.10.1", "3.10.2"):
        yield f"pause:{tag}", [pause], config | {"Labels": {"version": tag}}


def _build_web_server_images() -> Iterator[FixtureImage]:
    nginx = build_layer(
        collect_executables("nginx") | dict.fromkeys(["var/lib/nginx", "var/log/nginx"])
    )
    ports = {f"{E2E}/nginx:1.14-2": 80, f"{STAGING}/hostnet-nginx-{ARCHITECTURE}": 12003}
    for name, port in ports.items():
        site_layer = build_layer({"etc/nginx/nginx.conf": NGINX_CONFIG % port})
        yield name, [build_busybox_layer(), nginx, site_layer], {"Cmd": ["nginx"]}
    site_layer = build_layer({"www/index.html": "stand-in\n"})
    command = ["sh", "-c", "echo httpd; exec httpd -f -h /www"]
    yield f"{E2E}/httpd:2.4.39-4", [build_busybox_layer(), site_layer], {"Cmd": command}


def _build_user_images() -> Iterator[FixtureImage]:
    users = {
        "uid": "1002",
        "username": "www-data",
        "uid-group": "1003:1004",
        "username-group": "www-data:1004",
    }
    for name, user in users.items():
        yield f"{STAGING}/test-image-user-{name}", [build_busybox_layer()], {"User": user}
    accounts = {
        "etc/passwd": PASSWD + "default-user:x:1000:1000::/home:/bin/sh\n",
        "etc/group": GROUP + "default-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n",
    }
    yield (
        f"{STAGING}/test-image-predefined-group",
        [build_busybox_layer(), build_layer(accounts)],
        {"User": "1000"},
    )


def _build_setuid_layer() -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        run_command("gcc", "-static", "-xc", "-o", f"{directory}/nnp", "-", stdin=PRINT_EUID_SOURCE)
        return build_layer({"nnp": File(Path(directory, "nnp").read_bytes(), 0o4755)})
