"""Pulling seccomp profiles with the image puller, and looking them up for containers."""

from cri_shim.errors import ProfileNotFound
from cri_shim.images.puller import Puller, PullRequest
from cri_shim.security_profiles import artifact
from cri_shim.security_profiles.profile_store import ProfileRecord, ProfileStore
from cri_shim.util import thread_pool
lazy from cri_shim.oci.seccomp import pulled


class ProfileManager:
    """Pulls profiles into `profile_store`, with the registries and signature policy of `puller`."""

    def __init__(self, profile_store: ProfileStore, puller: Puller) -> None:
        self.profile_store = profile_store
        self._puller = puller
        self._policy = puller.signature_policy

    async def pull_profile(self, name: str, request: PullRequest) -> bool:
        """Store the profile at `request.reference`, which the caller spelled as `name`.

        Return whether it was cached. The CRI forbids contacting the registry for a stored digest,
        unless the signature policy requires a verification that has not happened yet.
        """
        reference = request.reference
        self._puller.get_platform(request.handler)  # rejects an unknown handler
        if self._policy.is_enabled:
            await self._policy.load_keys()
        stored = self.profile_store.records.get(reference.digest)
        if stored and self._policy.allows_name(str(reference), stored.signing_keys):
            record = ProfileRecord(stored.content, (name,), {})
            await self.profile_store.add_profile(reference.digest, record)
            return True
        async with self._puller.open_artifact(request) as (fetcher, fingerprint):
            _, manifest = await fetcher.fetch_manifest(reference.digest)
            content = await fetcher.read_blob(artifact.get_profile_blob(manifest), "profile")
            await thread_pool.run_in_thread(pulled.decode_profile, content)
        signing_keys = {reference.name: fingerprint} if fingerprint else {}
        record = ProfileRecord(content, (name,), signing_keys)
        await self.profile_store.add_profile(reference.digest, record)
        return False

    def read_profile(self, name: str) -> bytes:
        """Return the content of the profile that was pulled as `name`. Thread-safe.

        Raise `ProfileNotFound` if there is none, or if the signature policy now denies it.
        """
        reference = artifact.parse_pinned_reference(name)
        record = self.profile_store.records.get(reference.digest)
        if not record or reference not in map(artifact.parse_pinned_reference, record.references):
            raise ProfileNotFound(f"seccomp profile {name!r} not found: it has not been pulled")
        if not self._policy.allows_name(str(reference), record.signing_keys):
            raise ProfileNotFound(
                f"seccomp profile {name!r} must be pulled again: "
                "it was not verified with a key of pull.signature_keys"
            )
        return record.content
