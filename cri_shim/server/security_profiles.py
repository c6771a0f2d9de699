"""The ImageService's RPCs about security profiles."""

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.security_profiles import artifact
from cri_shim.security_profiles.manager import ProfileManager
from cri_shim.server.images import build_pull_request


class SecurityProfileService:
    """Handlers that pull, list and remove the seccomp profiles of `profiles`."""

    def __init__(self, profiles: ProfileManager) -> None:
        self._profiles = profiles

    async def PullSecurityProfile(
        self, request: cri.PullSecurityProfileRequest
    ) -> cri.PullSecurityProfileResponse:
        """Pull the profile `request.image`, unless it is stored already."""
        with artifact.mark_permanent_rejections():
            if request.profile_kind != cri.Seccomp:
                raise InvalidRequest(
                    f"profile_kind is {request.profile_kind}; expected {cri.Seccomp} (Seccomp)"
                )
            name = request.image.image
            pull_request = build_pull_request(artifact.parse_pinned_reference(name), request)
            is_cached = await self._profiles.pull_profile(name, pull_request)
        return cri.PullSecurityProfileResponse(cached=is_cached)

    async def ListSecurityProfiles(
        self, request: cri.ListSecurityProfilesRequest
    ) -> cri.ListSecurityProfilesResponse:
        """List all stored profiles, so that kubelet also removes those that the policy denies."""
        return cri.ListSecurityProfilesResponse(
            profiles=[
                cri.SecurityProfileInfo(
                    digest=digest, refs=record.references, size=len(record.content)
                )
                for digest, record in self._profiles.profile_store.records.items()
            ]
        )

    async def RemoveSecurityProfile(
        self, request: cri.RemoveSecurityProfileRequest
    ) -> cri.RemoveSecurityProfileResponse:
        """Remove the profile with `request.digest`. Existing containers keep their filters."""
        artifact.validate_digest(request.digest)
        await self._profiles.profile_store.remove_profile(request.digest)
        return cri.RemoveSecurityProfileResponse()
