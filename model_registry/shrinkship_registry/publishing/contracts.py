"""A model's contracts: which one a family is released under, and which one a new app pins."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace
from sqlalchemy import select

from shrinkship_registry import meaning
from shrinkship_registry.admin.releases import Draft, Pin, ReleaseInfo
from shrinkship_registry.admin.rollouts import Rollout
from shrinkship_registry.publishing import precedence
from shrinkship_registry.publishing.contract_matching import Established, match_contract
from shrinkship_registry.publishing.signers import signers_of
from shrinkship_registry.records import FamilyRecord
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import list_releases, read_numbered, read_release, require_model
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.storage import tables


def as_released(
    registry: Registry, draft: Draft, releases: Sequence[ReleaseInfo], rollouts: Sequence[Rollout]
) -> FamilyRecord:
    """The draft's family, with the contract that its meaning gives it among the model's `releases`."""
    family, read = draft.family, cache(registry.private.read)
    siblings: dict[str, list[ReleaseInfo]] = defaultdict(list)
    for each in reversed(releases):
        if meaning.declared(each.family.contract) == meaning.declared(family.contract):
            siblings[each.contract].append(each)
    earlier = [_established(family, precedence.by_precedence(each, rollouts), read) for each in siblings.values()]
    may_be_new = draft.new_contract or not releases
    return replace(
        family, contract=match_contract(family.contract, meaning.meaning_of(family, read), earlier, may_be_new)
    )


def pin(registry: Registry, model: str, release: int | None) -> Pin:
    require_model(registry, model)
    rollouts = read_rollouts(registry, model)  # first, so that every release that they name is among those read next
    contracts = {each.number: each.contract for each in list_releases(registry, model)}
    if release:
        pinned, later = [read_release(registry, model, release)], None
    else:
        numbers = precedence.current(contracts, rollouts, precedence.contract_to_pin(contracts, rollouts))
        pinned = read_numbered(registry, model, numbers)
        known = {contract for number, contract in contracts.items() if number <= pinned[0].number}
        later = max((number for number, contract in contracts.items() if contract not in known), default=None)
    signers = {key for each in pinned for key in signers_of(registry, each)}
    return Pin(pinned[0].contract, tuple(each.number for each in pinned), tuple(sorted(signers)), later)


def default_contracts(registry: Registry) -> dict[str, str]:
    """Each model, with the contract that a new app most likely wants."""
    table, rollouts = tables.releases, read_rollouts(registry)
    contracts: dict[str, dict[int, str]] = defaultdict(dict)
    with registry.database.connect() as connection:
        for model, number, contract in connection.execute(select(table.c.model, table.c.number, table.c.contract)):
            contracts[model][number] = contract
    return {
        model: precedence.default_contract(contracts[model], [each for each in rollouts if each.model == model])
        for model in sorted(contracts)
    }


def _established(family: FamilyRecord, releases: Sequence[ReleaseInfo], read: meaning.Reader) -> Established:
    """What one contract's `releases` have fixed. Those of 0.1.0 were unchecked and may disagree, so the first wins."""
    contract = releases[0].family.contract
    files = {
        kind: (each.number, file) for each in releases[::-1] for kind, file in meaning.list_files(each.family).items()
    }
    return Established(
        contract,
        lists={kind: (number, meaning.lines_of(file, read)) for kind, (number, file) in files.items()},
        required=dict.fromkeys(meaning.list_files(releases[0].family), releases[0].number),
        ordered_names={meaning.ordered_names(each.family): each.number for each in releases[::-1]},
        has_family=replace(family, contract=contract) in (each.family for each in releases),
    )
