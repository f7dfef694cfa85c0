"""How Python values are written as JSON, as DynamoDB items and as digests.

eachturn can store these, alone or nested: what JSON holds, `Decimal`, `UUID`, dates, times, `timedelta`, bytes, sets,
tuples, enums, dataclasses, named tuples, IP addresses, paths and Stripe objects. A subclass of a built-in type, such as
`Counter`, comes back as the built-in type.

It can also store Pydantic models, attrs classes, msgspec structs and `SimpleNamespace`, which is what most vendors'
SDKs return. They come back with all their attributes, and no validator runs again. One that holds a `SecretStr` cannot
be stored.

A set that eachturn hands out iterates in sorted order, and so in the same order in a replay. That covers the sets in
rows, items, parameters, cursors, positions and stored results. It is a subclass of `set` or `frozenset`, and `|`, `&`,
`-`, `^` and `copy` keep the order. A set of your own, such as `set(tags)`, does not, so loop over `sorted(...)` of it.

What happens to a value depends on its use:

- A cursor, a position or the result of `with_idempotency` comes back as an equal value. If JSON can hold all of it, its
  plain tuples come back as lists. A Stripe object loses its `client_secret`.
- A `key=`, or the first argument of `with_idempotency`, is only compared. `"1"` differs from `1`, but `Decimal("1.0")`
  does not. A `UUID` stands for its text, a dataclass or model for its fields, an enum for its value and a Stripe object
  for its `id`. That of an email or a block may not be empty.
- A value that is written to a DynamoDB table becomes plain data: a `float` a `Decimal`, a date, time or `UUID` text, an
  enum its value, and a dataclass or Stripe object a dict. A `timedelta`, or a `datetime` with no zone, is refused.
- The handler's result becomes plain data, with a dataclass or model as a dict. A type with no plain form is kept as
  text, with a warning. In JSON, a `Decimal` that a float cannot hold is text, as it is in `counts`.
- A count is added to a total. A `float` is rounded to 9 decimal places and a `Decimal` to 18, with a warning if that
  changes it.
"""
