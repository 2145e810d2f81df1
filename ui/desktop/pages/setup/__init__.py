"""The pages that choose, check and connect the devices."""
