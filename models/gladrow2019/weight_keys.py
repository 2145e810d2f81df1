"""The mapping between `nn.Module` attribute names and the keys in stored weights and checkpoints."""

_STORED_NAMES = {
    "condition_encoder": "see",
    "head": "answer",
    "global_branch": "far",
    "local_branch": "near",
    "upsampler": "paint",
}
"""The stored name of each attribute whose name differs. Renaming any other attribute needs a new entry."""
_ATTRIBUTE_NAMES = {stored_name: name for name, stored_name in _STORED_NAMES.items()}


def convert_to_stored_key(key: str) -> str:
    """Return the stored key for the `state_dict` key `key`."""
    return ".".join(_STORED_NAMES.get(name, name) for name in key.split("."))


def convert_to_module_key(stored_key: str) -> str:
    """Return the `state_dict` key for `stored_key`."""
    return ".".join(_ATTRIBUTE_NAMES.get(name, name) for name in stored_key.split("."))
