"""Calls to systemd over D-Bus. They raise `OSError`, and block unless they are async."""

from collections.abc import AsyncIterator, Mapping

from jeepney import (
    DBusAddress,
    DBusErrorResponse,
    HeaderFields,
    MatchRule,
    MessageType,
    message_bus,
    new_method_call,
)
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg
lazy from jeepney.io.asyncio import open_dbus_connection as open_async_connection

type UnitProperties = Mapping[str, tuple[str, object]]
"""A D-Bus signature and a value for each property name."""

_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
_TIMEOUT_SECONDS = 30


def set_unit_properties(unit: str, properties: UnitProperties) -> None:
    """Set `properties` on `unit` at run time only, so they end with the unit."""
    call_manager("SetUnitProperties", "sba(sv)", unit, True, list(properties.items()))


async def watch_reloads() -> AsyncIterator[None]:
    """Yield once subscribed, and whenever a daemon-reload has rewritten the cgroups' files."""
    rule = MatchRule(type="signal", interface=_MANAGER.interface, member="Reloading")
    try:
        async with await open_async_connection("SYSTEM") as connection:
            await connection.send(message_bus.AddMatch(rule))
            await connection.send(new_method_call(_MANAGER, "Subscribe"))
            while True:
                message = await connection.receive()
                header = message.header
                if rule.matches(message):
                    # systemd answers a call only after it has applied its queued cgroup changes.
                    await connection.send(new_method_call(_MANAGER, "GetUnit", "s", ("-.slice",)))
                elif header.message_type == MessageType.error:
                    raise DBusErrorResponse(message)
                elif header.fields[HeaderFields.sender] != message_bus.bus_name:
                    yield
    except (DBusErrorResponse, EOFError, ValueError) as error:
        raise OSError(f"cannot watch systemd for reloads: {error!r}") from error


def call_manager(method: str, signature: str, *arguments: object) -> tuple[object, ...]:
    """Call the systemd manager's `method` with `arguments` of the D-Bus `signature`."""
    try:
        with open_dbus_connection("SYSTEM", auth_timeout=_TIMEOUT_SECONDS) as connection:
            request = new_method_call(_MANAGER, method, signature, arguments)
            return tuple(
                unwrap_msg(connection.send_and_get_reply(request, timeout=_TIMEOUT_SECONDS))
            )
    except (DBusErrorResponse, ValueError) as error:  # ValueError: authentication failed
        raise OSError(f"systemd call {method} failed: {error}") from error
