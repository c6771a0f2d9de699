"""The RuntimeDefault profile: an allowlist of system calls, extended for each capability."""

import errno
import socket
from functools import lru_cache

from cri_shim.oci.spec import Seccomp, SeccompArgument, SeccompRule

# The runtime compiles the filter per architecture at every start and exec, so x32 is omitted.
ARCHITECTURES = {
    "x86_64": ("SCMP_ARCH_X86_64", "SCMP_ARCH_X86"),
    "aarch64": ("SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"),
}

_FILES = """
    open openat openat2 creat close close_range dup dup2 dup3 fcntl flock ioctl lseek pipe pipe2
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2
    copy_file_range sendfile splice tee vmsplice fadvise64 readahead cachestat
    fallocate truncate ftruncate fsync fdatasync sync syncfs sync_file_range
    stat lstat fstat newfstatat statx statfs fstatfs statmount listmount name_to_handle_at
    access faccessat faccessat2 chmod fchmod fchmodat fchmodat2 chown fchown fchownat lchown umask
    utime utimes utimensat futimesat chdir fchdir getcwd getdents getdents64 mkdir mkdirat rmdir
    link linkat symlink symlinkat readlink readlinkat unlink unlinkat rename renameat renameat2
    mknod mknodat getxattr lgetxattr fgetxattr getxattrat setxattr lsetxattr fsetxattr setxattrat
    listxattr llistxattr flistxattr listxattrat removexattr lremovexattr fremovexattr removexattrat
"""
_EVENTS = """
    select pselect6 poll ppoll eventfd eventfd2 fanotify_mark
    epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents
"""
_MEMORY = """
    brk mmap munmap mremap mprotect msync madvise mincore mseal remap_file_pages map_shadow_stack
    mlock mlock2 mlockall munlock munlockall membarrier memfd_create memfd_secret
    pkey_alloc pkey_free pkey_mprotect
"""
_PROCESSES = """
    fork vfork execve execveat exit exit_group wait4 waitid prctl uname sysinfo getrandom
    getpid getppid gettid getpgid setpgid getpgrp getsid setsid pidfd_open process_mrelease
    set_tid_address get_robust_list set_robust_list rseq restart_syscall
    futex futex_wait futex_waitv futex_wake futex_requeue
    getrlimit setrlimit prlimit64 getrusage times ptrace process_vm_readv process_vm_writev
"""
_SCHEDULING = """
    getcpu getpriority setpriority ioprio_get ioprio_set sched_yield sched_rr_get_interval
    sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam sched_setparam
    sched_getscheduler sched_setscheduler sched_get_priority_min sched_get_priority_max
"""
_CREDENTIALS = """
    getuid geteuid getresuid setuid setreuid setresuid setfsuid
    getgid getegid getresgid setgid setregid setresgid setfsgid getgroups setgroups capget capset
    seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self
    lsm_get_self_attr lsm_set_self_attr lsm_list_modules
"""
_SIGNALS = """
    kill tkill tgkill pidfd_send_signal pause sigaltstack signalfd signalfd4
    rt_sigaction rt_sigprocmask rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigreturn
    rt_sigqueueinfo rt_tgsigqueueinfo
"""
# The kernel itself requires CAP_SYS_TIME for a change through adjtimex or clock_adjtime.
_TIME = """
    time gettimeofday clock_gettime clock_getres adjtimex clock_adjtime nanosleep clock_nanosleep
    alarm getitimer setitimer timer_create timer_delete timer_gettime timer_settime timer_getoverrun
    timerfd_create timerfd_gettime timerfd_settime
"""
_SOCKETS = """
    socketpair bind listen accept accept4 connect shutdown getsockname getpeername
    getsockopt setsockopt sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
"""
_IPC = """
    msgget msgctl msgsnd msgrcv semget semctl semop semtimedop shmget shmctl shmat shmdt
    mq_open mq_unlink mq_getsetattr mq_notify mq_timedsend mq_timedreceive
"""
_32_BIT = """
    _llseek _newselect mmap2 fcntl64 sendfile64 truncate64 ftruncate64 ugetrlimit send recv
    stat64 lstat64 fstat64 fstatat64 statfs64 fstatfs64 sigprocmask sigreturn
    chown32 fchown32 lchown32 getgroups32 setgroups32
    getuid32 geteuid32 getresuid32 setuid32 setreuid32 setresuid32 setfsuid32
    getgid32 getegid32 getresgid32 setgid32 setregid32 setresgid32 setfsgid32
    clock_gettime64 clock_adjtime64 clock_getres_time64 clock_nanosleep_time64
    timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64 utimensat_time64
    futex_time64 ppoll_time64 pselect6_time64 io_pgetevents_time64 recvmmsg_time64
    mq_timedsend_time64 mq_timedreceive_time64 semtimedop_time64 rt_sigtimedwait_time64
    sched_rr_get_interval_time64
"""
_ALWAYS_ALLOWED = (
    *(_FILES, _EVENTS, _MEMORY, _PROCESSES, _SCHEDULING, _CREDENTIALS),
    *(_SIGNALS, _TIME, _SOCKETS, _IPC, _32_BIT),
)
_BY_MACHINE = {
    "x86_64": """
        arch_prctl modify_ldt get_thread_area set_thread_area uretprobe
        ipc socketcall waitpid fadvise64_64
    """,
    "aarch64": """
        arm_fadvise64_64 arm_sync_file_range sync_file_range2 breakpoint cacheflush set_tls
    """,
}
_BY_CAPABILITY = {
    "CAP_BPF": "bpf",
    "CAP_DAC_READ_SEARCH": "open_by_handle_at",
    "CAP_PERFMON": "perf_event_open",
    "CAP_SYSLOG": "syslog",
    "CAP_SYS_ADMIN": """
        clone clone3 unshare setns sethostname setdomainname
        mount umount umount2 mount_setattr move_mount open_tree fsopen fsconfig fsmount fspick
        quotactl quotactl_fd fanotify_init lookup_dcookie bpf perf_event_open syslog
    """,
    "CAP_SYS_BOOT": "reboot",
    "CAP_SYS_CHROOT": "chroot",
    "CAP_SYS_MODULE": "init_module finit_module delete_module",
    "CAP_SYS_NICE": "mbind get_mempolicy set_mempolicy set_mempolicy_home_node",
    "CAP_SYS_PACCT": "acct",
    "CAP_SYS_PTRACE": "kcmp pidfd_getfd process_madvise",
    "CAP_SYS_RAWIO": "ioperm iopl",
    "CAP_SYS_TIME": "clock_settime clock_settime64 settimeofday stime",
    "CAP_SYS_TTY_CONFIG": "vhangup",
}

# Every socket family is allowed except AF_ALG (38) and AF_VSOCK (40). A "greater than 40"
# rule would allow both: the filter compares 64 bits, and the kernel truncates the value to 32.
_LATER_FAMILIES = (39, 41, 42, 43, 44, 45)  # NFC, KCM, QIPCRTR, SMC, XDP and MCTP
# PER_LINUX and PER_LINUX32, each also with UNAME26, and the value that queries the personality.
_PERSONALITIES = (0x0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
_CLONE_NAMESPACES = 0x7E020000


@lru_cache(maxsize=16)
def build_profile(capabilities: frozenset[str], machine: str) -> Seccomp:
    """Return the profile for a process with `capabilities`, on `machine` as uname names it."""
    granted = [calls for name, calls in _BY_CAPABILITY.items() if name in capabilities]
    names = " ".join([*_ALWAYS_ALLOWED, _BY_MACHINE[machine], *granted]).split()
    rules = [
        SeccompRule(tuple(dict.fromkeys(names)), "SCMP_ACT_ALLOW"),
        _build_conditional_rule("socket", "LT", socket.AF_ALG),
        *(_build_conditional_rule("socket", "EQ", family) for family in _LATER_FAMILIES),
        *(_build_conditional_rule("personality", "EQ", value) for value in _PERSONALITIES),
    ]
    if "CAP_SYS_ADMIN" not in capabilities:
        rules += [
            _build_conditional_rule("clone", "MASKED_EQ", _CLONE_NAMESPACES),
            # A filter cannot read clone3's flags. ENOSYS makes the C library fall back to clone.
            SeccompRule(("clone3",), "SCMP_ACT_ERRNO", errno_ret=errno.ENOSYS),
        ]
    return Seccomp("SCMP_ACT_ERRNO", ARCHITECTURES[machine], syscalls=tuple(rules))


def list_syscall_names(machine: str) -> list[str]:
    """Return the calls that the profile allows on `machine` with every capability."""
    calls = [*_ALWAYS_ALLOWED, _BY_MACHINE[machine], *_BY_CAPABILITY.values()]
    return list(dict.fromkeys(" ".join(calls).split()))


def _build_conditional_rule(name: str, comparison: str, value: int) -> SeccompRule:
    """Allow the system call `name` if its first argument passes `comparison` with `value`."""
    condition = SeccompArgument(index=0, op=f"SCMP_CMP_{comparison}", value=int(value))
    return SeccompRule((name,), "SCMP_ACT_ALLOW", args=(condition,))
