"""A twin's prediction of the image of an f-matrix."""

import numpy as np

from holo_lab.models.aperture.encoding import HologramEncoder, compute_grid_offsets_px
from holo_lab.models.aperture.grids import ImageGrid, PupilGrid
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.numerics.transforms import apply_separable_transform


class ImagePredictor:
    """Predicts noise-free (roi_px, roi_px) images, in counts above the dark level, on grids finer than the solver's."""

    def __init__(self, twin: ApertureTwin, encoder: HologramEncoder) -> None:
        pupil_grid = PupilGrid.from_encoder(encoder, 11)
        self._camera, self._grid = twin.camera, encoder.grid
        self._image_grid = ImageGrid.from_roi(encoder.roi_px, ImageGrid.compute_node_count(encoder, 4))
        self._propagator = twin.create_propagator(encoder, pupil_grid, self._image_grid)
        self._waves = pupil_grid.compute_plane_waves(compute_grid_offsets_px(encoder.grid, encoder.roi_px))

    def __call__(self, f: np.ndarray, power: float = 1.0) -> np.ndarray:
        """Return the image of `f` (grid, grid) at `power` times the calibration's power."""
        field = apply_separable_transform(self._waves[0], f.astype(np.complex64)[:, None], self._waves[1].T)
        far_field = self._propagator.compute_far_field(field / (np.abs(field) + 1e-20))
        intensity = self._propagator.compute_blurred_intensity(far_field)
        return self._camera.compute_counts(self._image_grid.upsample_values(intensity[:, 0]) * power)

    def predict_central_spot(self) -> np.ndarray:
        """Return the image of the f-matrix whose only non-zero element is the central one."""
        f = np.zeros((self._grid, self._grid))
        f[self._grid // 2, self._grid // 2] = 1
        return self(f)
