"""Lean stand-ins for DynamoDB, SES and SQS: each a process on loopback, serving only the calls that are made."""
