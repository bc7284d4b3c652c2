"""The APIs. Each translates its body to a `GenerationRequest`, and the events back to its own JSON."""
