import pytest

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.errors import InvalidRequest, ResourceExhausted
from cri_shim.streaming.request_cache import RequestCache

EXEC_REQUEST = cri.ExecRequest(cmd=["true"], stdout=True)


def test_a_token_is_valid_once_and_only_for_its_request_type():
    cache = RequestCache()
    path = cache.insert_request(EXEC_REQUEST, RequestTarget())
    assert not cache.consume_token(path.replace("exec", "attach"))
    assert cache.consume_token(path).request == EXEC_REQUEST
    assert not cache.consume_token(path)


def test_expired_tokens_are_removed_and_free_capacity():
    now = 0
    cache = RequestCache(lambda: now)
    paths = [cache.insert_request(EXEC_REQUEST, RequestTarget()) for _ in range(1000)]
    with pytest.raises(ResourceExhausted):
        cache.insert_request(EXEC_REQUEST, RequestTarget())
    now = 59
    assert cache.consume_token(paths[0])
    now = 60
    assert not cache.consume_token(paths[1])
    assert all(cache.insert_request(EXEC_REQUEST, RequestTarget()) for _ in range(1000))


@pytest.mark.parametrize(
    ("request_", "expected_message"),
    [
        (cri.ExecRequest(stdout=True), "cmd"),
        (cri.ExecRequest(cmd=["a"]), "one of"),
        (cri.AttachRequest(tty=True, stderr=True), "tty and stderr"),
        (cri.PortForwardRequest(port=[80, 65536]), "65536"),
        (cri.PortForwardRequest(port=[0]), "port 0"),
    ],
)
def test_invalid_requests_are_rejected(request_, expected_message):
    with pytest.raises(InvalidRequest, match=expected_message):
        RequestCache().insert_request(request_, RequestTarget())
