"""Handlers drawn from a seed. Whatever their run meets, it must end as one plain call of the handler would."""
