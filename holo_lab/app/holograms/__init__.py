"""What all hologram methods share: the registry, the request, the results, their files, and the display state."""
