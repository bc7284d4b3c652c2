"""Tenants: who is calling, what they may call, and how much."""
