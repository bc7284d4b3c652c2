"""Pure functions from observed state to the desired catalog, replica count and statuses. No I/O."""
