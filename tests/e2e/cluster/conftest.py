"""The `kube` fixture."""

import pytest


@pytest.fixture(scope="module")
def kube(request, cluster):
    """The cluster, with the objects that the module's selected tests declare."""
    tests = [item.function for item in request.session.items if item.module is request.module]
    objects = [
        resource for test in dict.fromkeys(tests) for resource in getattr(test, "objects", ())
    ]
    if objects:
        cluster.apply_objects(*objects)
    yield cluster
    print(cluster.runtime.log[-5000:])
