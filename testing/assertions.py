"""Assertions about gRPC responses."""

from collections.abc import Iterator, Set
from contextlib import contextmanager

import grpc

RETRYABLE_CODES = (
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.UNKNOWN,  # how the peers report a reserved name
)
"""What a create call may return when it, or an earlier attempt, misses its deadline."""


@contextmanager
def assert_rpc_error(
    code: grpc.StatusCode | Set[grpc.StatusCode], expected_text: str = ""
) -> Iterator[None]:
    """Assert that the block raises a gRPC error whose details contain `expected_text`.

    `code` is the expected status code, or a set of acceptable ones.
    """
    codes = code if isinstance(code, Set) else {code}
    try:
        yield
    except grpc.RpcError as error:
        actual = f"{error.code().name}: {error.details()}"
        assert error.code() in codes, f"expected {code}, got {actual}"
        assert expected_text in (error.details() or ""), f"expected {expected_text!r} in {actual}"
    else:
        raise AssertionError(f"expected {code}, but the call succeeded")


@contextmanager
def allow_rpc_error(*codes: grpc.StatusCode) -> Iterator[None]:
    """Suppress a gRPC error of the block if its status code is one of `codes`."""
    try:
        yield
    except grpc.RpcError as error:
        if error.code() not in codes:
            raise
