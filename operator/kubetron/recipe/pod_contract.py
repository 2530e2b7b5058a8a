"""What the operator's pods and the launcher in them agree on."""

CONTAINER = "trainer"
LAUNCH_MOUNT = "/etc/kubetron"
STORAGE_MOUNT = "/runs"
CACHE_MOUNT = "/var/cache/kubetron"

# In a run's folder.
RECIPE_FILE = "recipe.yaml"
CHECKPOINTS_FOLDER = "checkpoints"
EXPORT_FOLDER = "export"
HF_HOME_FOLDER = "cache/huggingface"

CACHE_FOLDER = ".cache"  # in a namespace's folder. No recipe can have that name

# In a checkpoint's folder.
CHECKPOINT_MARKER = "kubetron.json"
DIVERGED_NOTE = "diverged"  # a run does not resume from one that has it

NODE_RANK_VARIABLE = "KUBETRON_NODE_RANK"
NODE_NAME_VARIABLE = "KUBETRON_NODE_NAME"
POD_UID_VARIABLE = "KUBETRON_POD_UID"
POD_ADDRESS_VARIABLE = "KUBETRON_POD_ADDRESS"
LEADER_VARIABLE = "KUBETRON_LEADER"
NAMESPACE_VARIABLE = "KUBETRON_NAMESPACE"  # the launcher sets it, for its workers
WORKERS_VARIABLE = "KUBETRON_WORKERS"  # the only one that a user may set

RECIPE_LABEL = "kubetron.dev/recipe"
NODE_ANNOTATION = "kubetron.dev/node"  # where the operator has pinned the pod

STORAGE_VOLUME = "storage"
LAUNCH_VOLUME = "launch"

GRACE_SECONDS = 600  # a pod leaves as soon as it has saved, which for a large model takes minutes
INTERRUPTED_EXIT_CODE = 143  # asked to stop before the run had ended

# The launcher gives each worker its own.
WORKER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def out_of_memory_message(limit: str | None) -> str:
    """What the operator and the launcher both say when the kernel has killed a process of the trainer."""
    where = f"for the container {CONTAINER} in podTemplate"
    if limit:
        return f"killed at the memory limit of {limit}; set a higher resources.limits.memory {where}"
    return f"killed when its node's memory ran out; set a higher resources.requests.memory {where}"
