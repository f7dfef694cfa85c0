"""What a job does to the outside world, and cannot take back: emails and Stripe writes."""
