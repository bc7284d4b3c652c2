"""Downloads models and adapters from their sources, and caches them on disk. It never imports torch."""
