# What `make dev` starts with. history.py then adds rows, day by day.

parameters:
  Stage: production
  OwnerEmail: owner@example.com
  NoticeSender: jobs@example.com
  SesSendRate: 3  # Slow enough to watch a mailing, and to pause it.
  BillingSender: billing@example.com

env:
  POWERTOOLS_LOG_LEVEL: CRITICAL  # The history holds failures on purpose.

tables:
  vendors:
    - {uid: vendor-000001, org_uid: org-1, name: Vendor 1, email: vendor1@example.com}
  products:
    - {org_uid: org-1, sku: SKU-000001, name: Product 1, price_cents: 1200}
    - {org_uid: org-1, sku: SKU-000002, name: Product 2, price_cents: 4500}

buckets:
  PricesBucket:
    2026/12.csv: |
      sku,price_cents
      SKU-000001,1300
      SKU-000002,4400
