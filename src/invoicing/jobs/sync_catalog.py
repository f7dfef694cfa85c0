"""Copies a supplier's catalog into the products table, one page of its API in each turn.

`url` answers `{"products": [{"id", "sku", "name", "price_cents"}], "next": cursor or null}`, and takes that
cursor back as `?cursor=`.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import requests
from msgspec import Meta

from eachturn import Context, job


@dataclass
class Params:
    url: Annotated[str, Meta(description="The address of the supplier's catalog")]


@job(params=Params)
def handler(params: Params, ctx: Context) -> Any:
    response = requests.get(params.url, params={"cursor": ctx.job.position}, timeout=20)
    response.raise_for_status()
    page = response.json()
    for product in page["products"]:
        # Keyed by the supplier's id, so the next run updates the same product and adds no second one.
        values = {column: product[column] for column in ("sku", "name", "price_cents")}
        ctx.sdk.update("products", product["id"], values, upsert=True)
        ctx.job.count("synced")
    if page["next"] is not None:
        return ctx.job.next(page["next"])
    return None
