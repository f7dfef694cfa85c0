"""Copies a supplier's catalog into the products table, one page of its API in each turn.

`data["url"]` answers `{"products": [{"id", "sku", "name", "price_cents"}], "next": cursor or null}`, and takes that
cursor back as `?cursor=`.
"""

from typing import Any

import requests

from eachturn import Context, FailTurn


def handler(data: dict[str, Any], ctx: Context) -> Any:
    if not data or not data.get("url"):
        raise FailTurn('The event has no data.url. Give the catalog\'s address, as in "data": {"url": "https://..."}.')
    response = requests.get(data["url"], params={"cursor": ctx.job.position}, timeout=20)
    response.raise_for_status()
    page = response.json()
    for product in page["products"]:
        # Keyed by the supplier's id, so a page that is retried adds nothing twice.
        values = {column: product[column] for column in ("sku", "name", "price_cents")}
        ctx.sdk.update("products", product["id"], values, upsert=True)
        ctx.job.count("synced")
    if page["next"] is not None:
        return ctx.job.next(page["next"])
    return None
