"""The words of each control, and what the operator must confirm for it."""

from typing import NamedTuple

from shrinkship_registry.admin.rollouts import Change, Preview


class Control(NamedTuple):
    """`asks` says that a form comes before the review. `warning` is what the operator must confirm."""

    title: str
    lead: str
    page: str = "rollouts"
    asks: bool = False
    warning: str = ""


_TAKES_AWAY = "Devices that hold a withdrawn release drop it at their next check-in."
_GOES_BACK = "This withdraws a newer release, and devices that hold it drop it at their next check-in."
_FORCES = "This overrules a pause, a withdrawal, another candidate or the guard."
_WARNED = "I have read the warning above."
CONTROLS = {
    "rollout": Control("Roll out", "Offer a release to a share of the devices.", asks=True),
    "raise": Control("Raise", "Offer the candidate to more devices.", asks=True),
    "pause": Control("Pause", "No more devices get the candidate. Those that have it keep it."),
    "resume": Control("Resume", "The candidate spreads again, at the share that it had."),
    "complete": Control("Complete", "The candidate becomes the stable release, for every device."),
    "rollback": Control("Roll back", "Devices return to the release that they had before.", warning=_TAKES_AWAY),
    "withdraw": Control("Withdraw", "Take a release away, whether or not it is on offer.", warning=_TAKES_AWAY),
    "set-guard": Control("Switch the guard", "While it is off, nothing stops a harmful candidate.", "rules"),
    "edit-tier": Control("Save tier", "Floors are signed into releases, and cannot change here.", "rules", asks=True),
    "remove-tier": Control("Remove tier", "Its devices join the highest other tier whose rule they meet.", "rules"),
    "reset-tiers": Control("Reset tiers", "Drop the edits, and follow the families' rules again.", "rules"),
    "deny": Control("Deny variant", "Keep a variant from a chip, an OS version, or both.", "rules", asks=True),
    "allow": Control("Lift denial", "These devices may run the variant again.", "rules"),
}


def to_confirm(control: Control, change: Change, plan: Preview) -> str:
    """The text beside the box that must be ticked, or none."""
    forces = _FORCES if getattr(change, "force", False) else ""
    withdraws = control.warning or (_GOES_BACK if plan.withdraws else "")
    return " ".join(filter(None, (forces, withdraws, _WARNED if plan.is_risky else "")))
