"""Compiles a profile with libseccomp as runc and crun do, and evaluates the BPF program."""

import ctypes
import ctypes.util
import errno
import operator
import os
import struct
import tempfile

import pytest

ALLOW = 0x7FFF0000
ERRNO = 0x00050000
X86_64 = 0xC000003E
X86 = 0x40000003
_ACTIONS = {
    "SCMP_ACT_KILL_PROCESS": 0x80000000,
    "SCMP_ACT_KILL": 0,
    "SCMP_ACT_KILL_THREAD": 0,
    "SCMP_ACT_TRAP": 0x00030000,
    "SCMP_ACT_ERRNO": ERRNO,
    "SCMP_ACT_LOG": 0x7FFC0000,
    "SCMP_ACT_ALLOW": ALLOW,
}
OPERATORS = [f"SCMP_CMP_{name}" for name in ("NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ")]
_JUMPS = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}

if os.uname().machine != "x86_64" or not (_library_name := ctypes.util.find_library("seccomp")):
    pytest.skip("needs libseccomp on x86-64", allow_module_level=True)
_library = ctypes.CDLL(_library_name)
_library.seccomp_init.restype = ctypes.c_void_p


class CompiledFilter:
    """The BPF program of the `linux.seccomp` value `profile`."""

    def __init__(self, profile):
        default = _encode_action(profile.default_action, profile.default_errno_ret)
        context = ctypes.c_void_p(_library.seccomp_init(ctypes.c_uint32(default)))
        try:
            if "SCMP_ARCH_X86" in (profile.architectures or ()):
                assert _library.seccomp_arch_add(context, X86) == 0
            for rule in profile.syscalls or ():
                if (action := _encode_action(rule.action, rule.errno_ret)) != default:
                    _add_rule(context, action, rule)
            with tempfile.TemporaryFile() as file:
                assert _library.seccomp_export_bpf(context, file.fileno()) == 0
                file.seek(0)
                self._instructions = list(struct.iter_unpack("HBBI", file.read()))
        finally:
            _library.seccomp_release(context)

    def evaluate_call(self, name, *arguments, architecture=X86_64):
        """Return the filter's result for the system call `name` with `arguments`."""
        number = _library.seccomp_syscall_resolve_name_arch(
            ctypes.c_uint32(architecture), name.encode()
        )
        assert number >= 0
        data = struct.pack("iIQ6Q", number, architecture, 0, *(*arguments, *[0] * 6)[:6])
        accumulator = 0
        index = 0
        while True:
            opcode, true_offset, false_offset, operand = self._instructions[index]
            index += 1
            match opcode:
                case 0x06:
                    return operand
                case 0x20:
                    (accumulator,) = struct.unpack_from("I", data, operand)
                case 0x54:
                    accumulator &= operand
                case 0x05:
                    index += operand
                case _:
                    index += true_offset if _JUMPS[opcode](accumulator, operand) else false_offset


def get_permissiveness(result):
    """Return the signed action of `result`. Among stacked filters, the kernel picks the lowest."""
    return ctypes.c_int32(result & 0xFFFF0000).value


def _encode_action(action, errno_ret):
    return _ACTIONS[action] | ((errno_ret or errno.EPERM) if action == "SCMP_ACT_ERRNO" else 0)


def _add_rule(context, action, rule):
    arguments = rule.args or ()
    comparisons = [
        struct.pack("IIQQ", arg.index, OPERATORS.index(arg.op) + 1, arg.value, arg.value_two or 0)
        for arg in arguments
    ]
    has_repeated_index = len({arg.index for arg in arguments}) < len(arguments)
    groups = [[comparison] for comparison in comparisons] if has_repeated_index else [comparisons]
    for name in rule.names:
        if (number := _library.seccomp_syscall_resolve_name(name.encode())) == -1:
            continue
        for group in groups:
            status = _library.seccomp_rule_add_array(
                context, ctypes.c_uint32(action), number, len(group), b"".join(group)
            )
            if status:
                raise OSError(-status, f"libseccomp rejects {rule}")
