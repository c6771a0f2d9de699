"""The built-in validator, which `[nri.validator]` configures."""

from collections.abc import Collection, Mapping

lazy import yaml

from cri_shim.api import nri_pb2 as nri
from cri_shim.config.nri import NriValidatorConfig
from cri_shim.nri.errors import NriRejected
from cri_shim.nri.merge import ClaimTable

REQUIRED_PLUGINS_ANNOTATION = "required-plugins.noderesource.dev"

_MAX_ANNOTATION_CHARACTERS = 2048  # A pod's author writes it, and the YAML parser is recursive.
_GO_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "TRUE", "True"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "FALSE", "False"), False
)


def validate_container(
    settings: NriValidatorConfig,
    request: nri.EventRequest,
    claims: ClaimTable,
    plugin_names: Collection[str],
) -> None:
    """Raise `NriRejected` if `settings` forbid the `claims` on the container in `request`.

    `plugin_names` has the name of each connected plugin, with and without its index.
    """
    linux = request.container.linux
    seccomp_key = "reject_unconfined_seccomp"
    if linux.HasField("seccomp_profile"):
        seccomp_key = {
            nri.SecurityProfile.RUNTIME_DEFAULT: "reject_default_seccomp",
            nri.SecurityProfile.LOCALHOST: "reject_custom_seccomp",
        }.get(linux.seccomp_profile.profile_type, seccomp_key)
    for key, field, description in (
        ("reject_hooks", nri.FIELD_OCI_HOOKS, "OCI hooks"),
        ("reject_namespaces", nri.FIELD_NAMESPACE, "namespaces"),
        ("reject_sysctls", nri.FIELD_SYSCTL, "sysctls"),
        (seccomp_key, nri.FIELD_SECCOMP_POLICY, "seccomp policy"),
    ):
        if getattr(settings, key) and (owners := claims.list_owners(field)):
            raise NriRejected(
                f"the NRI plugin {','.join(owners)} changed the container's {description},"
                f" and `nri.validator.{key}` is set"
            )
    required = _list_required_plugins(settings, request.pod.annotations, request.container.name)
    if missing := [name for name in dict.fromkeys(required) if name not in plugin_names]:
        raise NriRejected(f"required NRI plugins are not connected: {missing}")


def _list_required_plugins(
    settings: NriValidatorConfig, annotations: Mapping[str, str], container_name: str
) -> list[str]:
    if key := settings.tolerate_missing_annotation:
        value = _get_annotation(annotations, key, container_name, "false")
        if value not in _GO_BOOLEANS:
            raise NriRejected(f"the annotation {key} is {value[:100]!r}; expected true or false")
        if _GO_BOOLEANS[value]:
            return []
    key = REQUIRED_PLUGINS_ANNOTATION
    value = _get_annotation(annotations, key, container_name, "").strip() or "[]"
    try:
        return [*settings.required_plugins, *_parse_names(value)]
    except (ValueError, yaml.YAMLError) as error:
        raise NriRejected(
            f"the annotation {key} is {value[:100]!r}; expected a YAML list of names: {error}"
        ) from error


def _parse_names(text: str) -> list[str]:
    """Read only the top level of `text`: aliases can expand it exponentially, or without end."""
    if len(text) > _MAX_ANNOTATION_CHARACTERS:
        raise ValueError(f"it has over {_MAX_ANNOTATION_CHARACTERS} characters")
    node = yaml.compose(text, yaml.CSafeLoader)
    if not isinstance(node, yaml.SequenceNode):
        raise ValueError("it is not a list")
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise ValueError("an item is not a string")
    return [item.value for item in node.value]


def _get_annotation(
    annotations: Mapping[str, str], key: str, container_name: str, default: str
) -> str:
    candidates = (f"{key}/container.{container_name}", f"{key}/pod", key)
    return next((annotations[name] for name in candidates if name in annotations), default)
