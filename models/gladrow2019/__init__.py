"""The four models of Gladrow 2019. `settings`, `encoding` and `expert_system` do not import torch."""
