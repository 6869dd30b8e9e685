"""Which releases and contracts come first, given the rollouts: in checks, for a retry, and for a new app. No I/O."""

from collections.abc import Mapping, Sequence

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Rollout


def by_precedence(releases: Sequence[ReleaseInfo], rollouts: Sequence[Rollout]) -> list[ReleaseInfo]:
    """Those on offer first and withdrawn ones last, and otherwise the newest first."""
    offered, withdrawn = _offered(rollouts), _withdrawn(rollouts)
    return sorted(releases, key=lambda each: (each.number not in offered, each.number in withdrawn, -each.number))


def current(contracts: Mapping[int, str], rollouts: Sequence[Rollout], contract: str) -> list[int]:
    """A contract's releases that are on offer, and those that are waiting to follow them. Newest first.

    `contracts` gives each release's contract.
    """
    own = sorted((number for number in contracts if contracts[number] == contract), reverse=True)
    offered, withdrawn = _offered(rollouts).intersection(own), _withdrawn(rollouts)
    waiting = {number for number in own if number > max(offered, default=0)} - withdrawn
    return sorted(offered | waiting, reverse=True) or own[:1]


def is_overtaken(release: ReleaseInfo, releases: Sequence[ReleaseInfo], rollouts: Sequence[Rollout]) -> bool:
    """Whether some devices would refuse this release, as withdrawn or too old, but take its family under a new number.

    Publishing that family again then makes a new release, and is not treated as a retry.
    """
    tiers = [tier for each in rollouts if each.contract == release.contract for tier in each.tiers]
    floors = [each.min_release for each in releases if each.contract == release.contract]
    passed = max([*floors, *(tier.stable or 0 for tier in tiers)], default=0)
    return release.number < passed or release.number in _withdrawn(rollouts)


def default_contract(contracts: Mapping[int, str], rollouts: Sequence[Rollout]) -> str:
    """The latest contract that every tier is served, or else the latest on offer, or else the newest release's.

    Contracts are in the order of their first releases, so a fix for older apps changes nothing for the next one.
    """
    if live := _live(contracts, rollouts):
        return next((each for each in live if all(tier.stable for tier in each.tiers)), live[0]).contract
    return contracts[max(contracts.keys() - _withdrawn(rollouts) or contracts)]


def contract_to_pin(contracts: Mapping[int, str], rollouts: Sequence[Rollout]) -> str:
    """`default_contract`. It raises if a newer contract is partly rolled out, since the app could be for either."""
    contract, live = default_contract(contracts, rollouts), _live(contracts, rollouts)
    if live and live[0].contract != contract:
        served = next(each for each in live if each.contract == contract)
        raise InputError(
            f"release {max(live[0].offered)} of {served.model!r} has a new contract and reaches only some devices, and "
            f"release {max(served.offered)} has an earlier one; say which the app is for with release= (--release)"
        )
    return contract


def _live(contracts: Mapping[int, str], rollouts: Sequence[Rollout]) -> list[Rollout]:
    first = {contracts[number]: number for number in sorted(contracts, reverse=True)}
    return sorted((each for each in rollouts if each.offered), key=lambda each: -first[each.contract])


def _offered(rollouts: Sequence[Rollout]) -> set[int]:
    return {number for each in rollouts for number in each.offered}


def _withdrawn(rollouts: Sequence[Rollout]) -> set[int]:
    return {number for each in rollouts for tier in each.tiers for number in tier.withdrawn}
