"""Every field of every CRI request is read by the daemon, or is listed here with a reason.

mypy gives the type of each attribute access in the source, so a read of `Mount.image` does not
count for `ContainerConfig.image`. Rejecting a field reads it too. A message that several requests
share counts as one.
"""

import ast
import os
from pathlib import Path

import pytest
from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

import cri_shim
from cri_shim.api import cri_pb2 as api

PACKAGE_DIRECTORY = Path(cri_shim.__file__).parent
# These packages build requests or describe them, so their reads have no effect on a request.
EXCLUDED_PACKAGES = ("cri_shim.api", "cri_shim.audit", "cri_shim.cli")

WINDOWS_ONLY = "It applies only on a Windows node."
# Fields that need neither a use nor a rejection, each with the reason. Subfields are covered too.
IGNORED_FIELDS = {
    "ImageSpec.image_ref": "It is an output of ContainerStatus.",
    "LinuxPodSandboxConfig.overhead": "kubelet applies it to the pod's cgroup.",
    "LinuxPodSandboxConfig.resources": "kubelet applies it to the pod's cgroup.",
    "LinuxSandboxSecurityContext.readonly_rootfs": "A pause process's root is always read-only.",
    "LinuxSandboxSecurityContext.supplemental_groups_policy": (
        "A pause process has no /etc/group, so Merge and Strict are equal."
    ),
    "UpdateContainerResourcesRequest.annotations": "The CRI defines no key for it.",
    "UpdateContainerResourcesRequest.windows": WINDOWS_ONLY,
    "VersionRequest.version": "There is one version, which the response names.",
    "WindowsContainerConfig.resources": WINDOWS_ONLY,
    "WindowsContainerSecurityContext.credential_spec": WINDOWS_ONLY,
    "WindowsContainerSecurityContext.run_as_username": WINDOWS_ONLY,
    "WindowsSandboxSecurityContext.credential_spec": WINDOWS_ONLY,
    "WindowsSandboxSecurityContext.namespace_options": WINDOWS_ONLY,
    "WindowsSandboxSecurityContext.run_as_username": WINDOWS_ONLY,
}


def list_request_fields():
    """Return `Message.field` for each field that a request reaches through no ignored field."""
    pending = [
        method.input_type
        for service in api.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    ]
    field_names = set()
    while pending:
        message = pending.pop()
        for field in message.fields:
            name = f"{message.name}.{field.name}"
            child = field.message_type
            is_leaf = not child or child.GetOptions().map_entry or name in IGNORED_FIELDS
            if not is_leaf and name not in field_names:
                pending.append(child)
            field_names.add(name)
    return field_names


def list_message_names(expression_type):
    """Return the names of the CRI messages that `expression_type` can be."""
    return [
        item.type.name
        for item in map(types.get_proper_type, types.flatten_nested_unions([expression_type]))
        if isinstance(item, types.Instance) and item.type.module_name == api.__name__
    ]


def list_field_reads(tree, expression_types):
    """Yield `Message.field` for each read in mypy's `tree`, given its `expression_types`."""
    assignment_ends = {
        (node.end_lineno, node.end_col_offset)
        for node in ast.walk(ast.parse(Path(tree.path).read_bytes()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    for expression in get_subexpressions(tree):
        if (
            isinstance(expression, nodes.MemberExpr)
            and expression.expr in expression_types
            and (expression.end_line, expression.end_column) not in assignment_ends
        ):
            for message_name in list_message_names(expression_types[expression.expr]):
                yield f"{message_name}.{expression.name}"


@pytest.fixture(scope="module")
def field_reads():
    """The fields that the daemon's source reads from a typed value."""
    options = Options()
    options.preserve_asts = True
    options.export_types = True
    options.incremental = False
    options.cache_dir = os.devnull
    result = build.build(create_source_list([str(PACKAGE_DIRECTORY)], options), options)
    return {
        name
        for module, tree in result.files.items()
        if module.startswith("cri_shim.") and not module.startswith(EXCLUDED_PACKAGES)
        for name in list_field_reads(tree, result.types)
    }


def test_every_request_field_is_read_or_listed(field_reads):
    unhandled = list_request_fields() - field_reads - IGNORED_FIELDS.keys()
    assert not unhandled, "use, reject or list these fields: " + ", ".join(sorted(unhandled))


def test_ignored_fields_exist():
    assert not IGNORED_FIELDS.keys() - list_request_fields()
