"""The kernel's boot id. The keeper imports this module, so it imports nothing."""


def read_boot_id() -> str:
    """Return the UUID that the kernel generates at each boot, without a trailing newline."""
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        return file.read().decode().strip()
