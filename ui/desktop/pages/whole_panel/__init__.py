"""The pages that use every pixel of the panel: thin layers over `Lab.panel`."""
