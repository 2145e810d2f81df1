"""The difference between two lists of spots, as the arguments of an array edit."""

from dataclasses import dataclass

import numpy as np

from holo_lab.models.whole_panel.spots import Spots


@dataclass(frozen=True, kw_only=True)
class SpotDifference:
    """The spots to append, and the indices, from 0 in the old list, to remove and to reweight."""

    add: Spots | None
    remove: list[int]
    weights: dict[int, float]


def compute_spot_difference(old_spots: Spots, new_spots: Spots) -> SpotDifference | None:
    """Return the edit that turns `old_spots` into `new_spots`, or None if it would keep no spot or there is none.

    A spot is kept if its position and its charge are exactly equal. Kept spots must come first, in their old order.
    """
    old_index_by_key = {key: index for index, key in enumerate(_list_keys(old_spots))}
    old_indices = np.array([old_index_by_key.get(key, -1) for key in _list_keys(new_spots)])
    kept_indices = old_indices[: np.count_nonzero(old_indices >= 0)]
    if not kept_indices.size or kept_indices.min() < 0 or (np.diff(kept_indices) <= 0).any():
        return None
    added_indices = np.arange(len(kept_indices), len(new_spots))
    return SpotDifference(
        add=new_spots[added_indices] if added_indices.size else None,
        remove=np.setdiff1d(np.arange(len(old_spots)), kept_indices).tolist(),
        weights={
            index: weight
            for index, weight in zip(kept_indices.tolist(), new_spots.weight.tolist(), strict=False)
            if weight != old_spots.weight[index]
        },
    )


def _list_keys(spots: Spots) -> list[tuple[float, ...]]:
    return list(map(tuple, np.column_stack([spots.xy, spots.z, spots.charge]).tolist()))
