"""Moving traps: trajectories, rearrangement and playback."""
