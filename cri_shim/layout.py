"""The names of the files and directories that cri-shim creates.

They are a stored format: an upgraded daemon finds running containers and layers by these names.
The module has no imports, so that the keeper and the pull worker can use it.
"""

# In both ROOT and STATE
LOCK_FILE = "lock"
PODS_DIRECTORY = "pods"

# In ROOT
DATABASE_FILE = "state.db"
RESERVE_FILES = tuple(f"reserve-{index}" for index in range(8))
AUDIT_LOG_FILE = "audit.log"
IMAGES_DIRECTORY = "images"
TRASH_DIRECTORY = "removed-bundles"
CONTAINERS_DIRECTORY = "containers"  # also in STATE/keeper

# In ROOT/images
LAYERS_DIRECTORY = "layers"
EMPTY_DIRECTORY = "empty"  # also in a bundle
CONTENT_DIRECTORY = "content"

# In ROOT/images/content
BLOBS_DIRECTORY = "blobs"
INGEST_DIRECTORY = "ingest"

# In ROOT/images/layers/ID
LAYER_FILES_DIRECTORY = "fs"
LAYER_OPAQUE_FILE = "opaque"
LAYER_WHITEOUTS_FILE = "whiteouts"
LAYER_LINKS_FILE = "links"
LAYER_FILE_LIST = "files"

# In ROOT/images/layers/ID, for a lazy layer
LAYER_METADATA_FILE = "metadata.erofs"
LAYER_SPANS_DIRECTORY = "spans"
LAYER_INDEX_FILE = "index.json"
LAYER_CHUNKS_FILE = "chunks"
LAYER_ENTRIES_FILE = "entries"
LAYER_VERDICT_FILE = "verdict"

# In a bundle: ROOT/containers/ID, or ROOT/pods/ID for a pause container
SPEC_FILE = "config.json"
ROOTFS_DIRECTORY = "rootfs"
UPPER_DIRECTORY = "upper"
WORK_DIRECTORY = "work"
VOLUMES_DIRECTORY = "volumes"
UNCHARGED_DIRECTORY = "uncharged"
MOUNTED_IMAGE_PREFIX = "mounted-image-"
MOUNTED_LAYER_PREFIX = "mounted-layer-"
CHECKPOINT_DIRECTORY = "checkpointing"
RESTORE_DIRECTORY = "restoring"
CHECKPOINT_OUTPUT_SYMLINK = "checkpoint-output"  # only in ROOT/pods/ID

# In STATE
KEEPER_DIRECTORY = "keeper"
RUNTIMES_DIRECTORY = "runtimes"
PULL_CGROUPS_DIRECTORY = "pull-cgroups"
SPAN_FETCHER_DIRECTORY = "span-fetcher"
PROBE_PREFIX = "probe-"
BOOT_ID_SYMLINK = "boot"
AUDIT_BACKLOG_FILE = "audit.backlog"

# In STATE/pods/ID, beside one pinned namespace per type, which is named as in /proc/PID/ns
SHM_DIRECTORY = "shm"
POD_PID_NAMESPACE_FILE = "pid"
CONTAINER_PID_NAMESPACE_PREFIX = "pid-"
LOOPBACK_LOCK_FILE = "loopback-locked"

# In STATE/keeper, beside LOCK_FILE and CONTAINERS_DIRECTORY
KEEPER_SOCKET_FILE = "socket"
KEEPER_COMMAND_FILE = "command"
KEEPER_ERROR_LOG_FILE = "errors.log"
EXECS_DIRECTORY = "execs"

# In STATE/keeper/containers/ID and STATE/keeper/execs/ID
PROCESS_RECORD_FILE = "record"
PROCESS_PID_FILE = "pid"
PROCESS_LOG_FILE = "log"
PROCESS_CONSOLE_SOCKET = "console"
EXEC_SPEC_FILE = "process.json"
EXEC_INTERNAL_PID_FILE = "internal-pid"
EXEC_KILL_COMMAND_FILE = "kill-command"

# Outside ROOT and STATE
USERNS_ROOTFS_DIRECTORY = "/run/cri-shim-roots"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CONTAINERD_SOCKET_PRIVATE_PREFIX = ".cri-shim-"  # in the same directory

# Glob patterns for all of cri-shim's entries in ROOT and in STATE, which may contain others too.
ROOT_PATTERNS = (
    CONTAINERS_DIRECTORY,
    IMAGES_DIRECTORY,
    PODS_DIRECTORY,
    TRASH_DIRECTORY,
    AUDIT_LOG_FILE,
    f"{AUDIT_LOG_FILE}.[0-9]*",
    *RESERVE_FILES,
    *(DATABASE_FILE + suffix for suffix in ("", "-wal", "-shm", "-journal")),
    LOCK_FILE,
)
STATE_PATTERNS = (
    BOOT_ID_SYMLINK,
    KEEPER_DIRECTORY,
    PODS_DIRECTORY,
    f"{PROBE_PREFIX}*",
    PULL_CGROUPS_DIRECTORY,
    RUNTIMES_DIRECTORY,
    SPAN_FETCHER_DIRECTORY,
    AUDIT_BACKLOG_FILE,
    LOCK_FILE,
)

# The directories in which the daemon deletes entries that have no record.
ROOT_COLLECTED_DIRECTORIES = (
    CONTAINERS_DIRECTORY,
    IMAGES_DIRECTORY,
    PODS_DIRECTORY,
    TRASH_DIRECTORY,
)
STATE_COLLECTED_DIRECTORIES = (
    KEEPER_DIRECTORY,
    PODS_DIRECTORY,
    PULL_CGROUPS_DIRECTORY,
    RUNTIMES_DIRECTORY,
)

# Any one of these entries shows that cri-shim has used the directory before.
ROOT_MARKERS = (DATABASE_FILE, LOCK_FILE, *RESERVE_FILES)
STATE_MARKERS = (LOCK_FILE, f"{KEEPER_DIRECTORY}/{LOCK_FILE}", DATABASE_FILE)
