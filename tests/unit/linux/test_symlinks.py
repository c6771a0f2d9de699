import errno

import pytest

from cri_shim.linux import symlinks


def resolve_path(path, targets):
    current = []

    def enter_child(name):
        if target := targets.get(b"/".join([*current, name])):
            return target
        current.append(name)
        return None

    symlinks.walk_path(
        path.split(b"/"),
        enter_child=enter_child,
        enter_parent=lambda: current and current.pop(),
        enter_root=current.clear,
    )
    return b"/".join(current)


@pytest.mark.parametrize(
    ("path", "expected"),
    [(b"/a/./b//c", b"a/b/c"), (b"a/relative/../x", b"b/x"), (b"a/absolute/x", b"c/x")],
)
def test_symlinks_are_followed_before_parent_components(path, expected):
    assert resolve_path(path, {b"a/relative": b"../b/c", b"a/absolute": b"/c"}) == expected


def test_symlink_count_is_limited():
    targets = {b"%d" % index: b"%d" % (index + 1) for index in range(symlinks.MAX_SYMLINKS + 1)}
    assert resolve_path(b"1", targets) == b"41"
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ELOOP):
        resolve_path(b"0", targets)
