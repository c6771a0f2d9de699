"""Calling admission plugins: commands and gRPC services."""

import asyncio

import grpc
import msgspec
from google.protobuf import json_format
from google.protobuf.message import Message

from cri_shim.admission.rules import Denial
from cri_shim.api import admission_pb2, admission_pb2_grpc
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.config.admission import AdmissionPluginConfig
from cri_shim.linux import process

MAX_MESSAGE_LENGTH = 1000  # a gRPC error travels in a header, whose size clients limit


class PluginError(Exception):
    """The plugin failed, timed out or returned an invalid response."""


class _Decision(msgspec.Struct):
    allowed: bool = msgspec.field(name="allowed")
    reason: str | None = msgspec.field(name="reason", default=None)
    message: str | None = msgspec.field(name="message", default=None)


async def call_plugin(
    plugin: AdmissionPluginConfig,
    semaphore: asyncio.Semaphore,
    rpc: str,
    request: Message,
    target: RequestTarget,
) -> Denial | None:
    """Return the denial of `plugin` for the `request` of `rpc` on `target`, or None.

    `plugin.timeout` includes the wait for `semaphore`. Raises `PluginError`.
    """
    call = _run_plugin_command if plugin.command else _call_plugin_service
    try:
        async with asyncio.timeout(plugin.timeout), semaphore:
            decision = await call(plugin, rpc, _sanitize_request(request, target), target)
    except TimeoutError:
        raise PluginError(f"it timed out after {plugin.timeout:g} s") from None
    if decision.allowed:
        return None
    message = decision.message or f"{rpc} is denied on this node"
    reason = decision.reason or ""
    return Denial(
        message[:MAX_MESSAGE_LENGTH], plugin=plugin.display_name, reason=reason[:MAX_MESSAGE_LENGTH]
    )


def _sanitize_request(request: Message, target: RequestTarget) -> Message:
    """Return a copy of `request` without credentials, and with the pod config of `target`."""
    sanitized = type(request)()
    sanitized.CopyFrom(request)
    if isinstance(sanitized, cri.PullImageRequest | cri.PullSecurityProfileRequest):
        sanitized.ClearField("auth")
    if isinstance(sanitized, cri.CreateContainerRequest) and target.pod_config is not None:
        sanitized.sandbox_config.CopyFrom(target.pod_config)
    return sanitized


async def _run_plugin_command(
    plugin: AdmissionPluginConfig, rpc: str, request: Message, target: RequestTarget
) -> _Decision:
    admit_request = {"rpc": rpc, "request": json_format.MessageToDict(request)}
    if target.pod_config is not None:
        admit_request["pod"] = json_format.MessageToDict(target.pod_config)
    if target.container_name:
        admit_request["containerName"] = target.container_name
    if target.exec_user:
        admit_request["user"] = target.exec_user
    stdin = msgspec.json.encode(admit_request) + b"\n"
    try:
        result = await process.run_process(plugin.command, stdin=stdin, timeout=plugin.timeout)
    except TimeoutError:  # a subclass of OSError
        raise
    except OSError as error:
        raise PluginError(f"it cannot be started: {error}") from error
    if result.exit_code:
        exit_description = (
            f"status {result.exit_code}" if result.exit_code > 0 else f"signal {-result.exit_code}"
        )
        stderr = result.stderr.strip()[-MAX_MESSAGE_LENGTH:].decode(errors="replace")
        raise PluginError(f"it ended with {exit_description}{stderr and ': '}{stderr}")
    try:
        return msgspec.json.decode(result.stdout.decode("utf-8-sig"), type=_Decision)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PluginError(f"its response is not valid: {error}") from error


async def _call_plugin_service(
    plugin: AdmissionPluginConfig, rpc: str, request: Message, target: RequestTarget
) -> _Decision:
    admit_request = admission_pb2.AdmitRequest(rpc=rpc, container_name=target.container_name)
    admit_request.user = target.exec_user
    admit_request.request.Pack(request)
    if target.pod_config is not None:
        admit_request.pod.Pack(target.pod_config)
    # A persistent channel backs off after a failure, and would keep denying requests for a
    # plugin that has already restarted.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    try:
        async with grpc.aio.insecure_channel(f"unix:{plugin.socket}", options) as channel:
            stub = admission_pb2_grpc.AdmissionStub(channel)  # type: ignore[no-untyped-call]
            decision = await stub.Admit(admit_request, timeout=plugin.timeout)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError from None
        raise PluginError(
            f"{error.code().name}: {(error.details() or '')[:MAX_MESSAGE_LENGTH]}"
        ) from error
    if decision is None:  # how grpc.aio reports a reply that it cannot decode
        raise PluginError("its response is not an AdmitResponse")
    return _Decision(decision.allowed, decision.reason, decision.message)
