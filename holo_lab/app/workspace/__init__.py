"""Stored state of a lab: paths, data sets, and the stores of calibrations, models, designs and trap lists."""
