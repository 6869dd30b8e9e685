"""A family's record as text."""

from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table

from shrinkship_registry.display.figures import MISSING, size
from shrinkship_registry.records import FamilyRecord


def summarise(record: FamilyRecord) -> str:
    from shrinkship_server.selection.tier_offers import tier_offers  # it loads NumPy, which most commands do without

    offers = tier_offers(record)
    columns = ("variant", "offered to", "floors met", record.metric, "download", "patch", "memory", "p50", "p95")
    table = Table(*columns, box=box.SIMPLE)
    for variant in record.variants:
        signed = variant.signed
        table.add_row(
            signed.name,
            ", ".join(each.tier.name for each in offers if each.variant is variant) or MISSING,
            ", ".join(tier for tier, floor in record.floors.items() if signed.metric >= floor),
            f"{signed.metric:.4f}",
            *map(size, (variant.download_bytes, variant.patch_bytes, signed.peak_memory_bytes)),
            f"{signed.p50_ms:.3g} ms",
            f"{signed.p95_ms:.3g} ms",
        )
    text = StringIO()
    Console(file=text, width=320, markup=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines() if line.strip()), *record.notes])
