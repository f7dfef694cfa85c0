"""How Python values are written as JSON, as DynamoDB items and as digests."""
