"""Real worker processes under random faults, judged by what SES and Stripe received."""
