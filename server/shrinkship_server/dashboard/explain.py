"""Which variant a device gets, and why."""

from flask import render_template
from msgspec import structs

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import Name
from shrinkship_bridge.protocol.runtimes import ABIS, RUNTIMES
from shrinkship_registry.admin.common import ContractPrefix
from shrinkship_registry.admin.selection import ExplainRequest, Explanation, Linked, Sketch, Text
from shrinkship_registry.errors import NotFoundError
from shrinkship_server.dashboard.forms import FormError
from shrinkship_server.dashboard.routing import Site
from shrinkship_server.selection import explain as explaining


class Device(Sketch, frozen=True, kw_only=True):
    """The form's fields. With `runtime`, the app includes only that one."""

    runtime: Text | None = None
    contract: ContractPrefix | None = None


def add_pages(site: Site) -> None:
    @site.page("/models/<model>/explain")
    def explain(model: Name, query: Device | None) -> str:
        live = site.catalogue.fresh().live
        contracts = [contract[:12] for name, contract in live if name == model]
        found = query and _explained(live, model, query)
        choices = {"contracts": contracts, "runtimes": RUNTIMES, "abis": ABIS}
        return render_template("explain.html", query=query or Device(), found=found, **choices)


def _explained(live: explaining.Live, model: str, query: Device) -> Explanation:
    fields = {name: getattr(query, name) for name in Sketch.__struct_fields__}
    sketch = structs.replace(Sketch(**fields), runtimes=(Linked(query.runtime),) if query.runtime else None)
    try:
        return explaining.explain(live, model, ExplainRequest(sketch, query.contract))
    except (InputError, NotFoundError) as error:
        raise FormError(str(error)) from error
