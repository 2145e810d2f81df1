"""The desktop app: pages over one `Lab`, which the device thread drives."""
