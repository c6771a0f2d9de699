#!/usr/bin/env python3
"""A command plugin: every pod outside kube-system must have the label `owner`.

[[admission.plugins]]
command = ["/usr/local/bin/require_owner.py"]
rpcs = ["RunPodSandbox"]
"""

import json
import sys


def admit_request(admit_input: dict) -> dict:
    """Return the decision for `admit_input`, the JSON object on stdin."""
    if admit_input["rpc"] != "RunPodSandbox":
        return {"allowed": True}
    # Protobuf's JSON omits empty fields.
    pod = admit_input["request"].get("config", {})
    metadata = pod.get("metadata", {})
    if metadata.get("namespace") == "kube-system" or pod.get("labels", {}).get("owner"):
        return {"allowed": True}
    message = f"pod {metadata.get('name')} needs the label 'owner'"
    return {"allowed": False, "reason": "NoOwner", "message": message}


if __name__ == "__main__":
    json.dump(admit_request(json.load(sys.stdin.buffer)), sys.stdout)
