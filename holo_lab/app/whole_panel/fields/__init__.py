"""Complex targets, standard beams, targets in several planes, and z-stacks."""
