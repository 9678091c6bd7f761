"""Model files with their manifests, in a folder to carry to another machine."""

from dataclasses import replace
from pathlib import Path

from workbench.device.schema.row import Row
from workbench.device.system.errors import UnavailableError
from workbench.device.system.progress import say
from workbench.export.make import make
from workbench.shipping.copies import NO_FILE, Copies
from workbench.sweeps.lab import Lab, connected
from workbench.sweeps.plan import left_out, orders_for, sized_models
from workbench.sweeps.settings import Settings


def export_to(settings: Settings, folder: Path) -> list[Row]:
    """The `file` of each row that has one is its copy. `workbench run --models FOLDER` runs them."""
    with connected(settings.model_copy(update={"cluster": None})) as (machine, helper):
        orders = orders_for(sized_models(settings), settings, helper)
        for reason in left_out(orders, settings):
            say(reason)
        no_file = UnavailableError(NO_FILE)
        orders = [order if order.runtime.format.inspector else replace(order, source=no_file) for order in orders]
        folder.mkdir(parents=True, exist_ok=True)
        rows, copies = make(orders, Lab(settings, machine, helper, orders).workshop), Copies(folder)
        return [row.having(file=copies.add(row.model, row.file)) if row.ok and row.file else row for row in rows]
