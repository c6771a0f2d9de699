"""The limits and the consistency of the profile store."""

import asyncio
from contextlib import closing

import pytest

from cri_shim.errors import ResourceExhausted
from cri_shim.security_profiles import profile_store
from cri_shim.security_profiles.profile_store import ProfileRecord, ProfileStore
from cri_shim.store import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield store


@pytest.mark.parametrize(
    ("limit_name", "limit", "digest"),
    [
        ("MAX_STORE_BYTES", 5, "other"),
        ("MAX_PROFILE_COUNT", 1, "other"),
        ("MAX_REFERENCE_COUNT", 1, "first"),
    ],
)
async def test_write_past_a_limit_changes_nothing(store, monkeypatch, limit_name, limit, digest):
    monkeypatch.setattr(profile_store, limit_name, limit)
    profiles = await ProfileStore.open(store)
    await profiles.add_profile("first", first := ProfileRecord(b"{}", ("a",), {}))
    second = ProfileRecord(b"{}", ("b",), {})
    with pytest.raises(ResourceExhausted, match=f"the limit is {limit}"):
        await profiles.add_profile(digest, second)
    await profiles.add_profile("first", first)
    assert profiles.records == (await ProfileStore.open(store)).records == {"first": first}
    await profiles.remove_profile("first")
    await profiles.add_profile(digest, second)
    assert profiles.records == {digest: second}


async def test_concurrent_and_cancelled_writes_keep_every_reference_and_key(store):
    profiles = await ProfileStore.open(store)
    writes = [
        asyncio.create_task(profiles.add_profile("x", ProfileRecord(b"{}", (name,), {name: "key"})))
        for name in "abc"
    ]
    await asyncio.sleep(0)
    writes[0].cancel()
    await asyncio.wait(writes)
    expected = {"x": ProfileRecord(b"{}", ("a", "b", "c"), dict.fromkeys("abc", "key"))}
    assert profiles.records == (await ProfileStore.open(store)).records == expected
