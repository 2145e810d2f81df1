"""`bench.toml` as a form. Settings that have no field are preserved."""

from dataclasses import replace
from typing import Any, NamedTuple

from PyQt6.QtWidgets import QComboBox, QGridLayout, QWidget

from holo_lab.app.hardware.discovery import DeviceInventory
from holo_lab.core.errors import InputError
from holo_lab.core.records import NO_CAMERA_DRIVER
from holo_lab.core.settings import BenchSettings, LaserSettings
from holo_lab.drivers.screen.profiles import SCREEN_PROFILES
from holo_lab.ui.desktop.widgets.factories import (
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_row,
    create_spin_box,
)


class DeviceSelection(NamedTuple):
    """A driver's name, and the value of the option that identifies one of its devices."""

    name: str
    device_id: str | None = None


_DEVICE_ID_OPTIONS = {"screen": "screen", "genicam": "serial", "ipg": "port"}
_DEVICE_TOOLTIP = "Choose one, or type a plug-in's name as package.module:Class"
_NO_DRIVER = ""


class DeviceComboBox(QComboBox):
    """A list of devices that also accepts a typed plug-in name."""

    def __init__(self) -> None:
        super().__init__()
        self.setEditable(True)
        self.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setToolTip(_DEVICE_TOOLTIP)
        self._drivers: dict[str, DeviceSelection] = {}
        if line_edit := self.lineEdit():  # Show the beginning of a long name.
            self.currentIndexChanged.connect(lambda: line_edit.setCursorPosition(0))

    @property
    def driver(self) -> DeviceSelection:
        """The selected or typed device."""
        return self._drivers.get(self.currentText(), DeviceSelection(self.currentText().strip()))

    def set_drivers(self, drivers: dict[str, DeviceSelection], selected: DeviceSelection) -> None:
        """List `drivers` by their display text, and select `selected`, adding it if it is absent."""
        if selected not in drivers.values():
            drivers = drivers | {" ".join(filter(None, selected)): selected}
        self._drivers = drivers
        self.clear()
        self.addItems(drivers)
        if view := self.view():  # The list is wider than the box, so that it shows whole names.
            view.setMinimumWidth(view.sizeHintForColumn(0) + 2 * self.fontMetrics().height())
        self.setCurrentIndex(list(drivers.values()).index(selected))


class BenchForm(QWidget):
    """The most common bench settings, one group for each section of the file. `devices_only` hides the rest."""

    def __init__(self, devices_only: bool = False) -> None:
        super().__init__()
        self._loaded_settings = BenchSettings()
        self._devices: DeviceInventory | None = None
        self._producer: str | None = None
        self._loaded_values: dict[QWidget, float] = {}
        self.slm_combo, self.camera_combo, self.laser_combo = DeviceComboBox(), DeviceComboBox(), DeviceComboBox()
        self.profile_combo = create_combo_box(
            SCREEN_PROFILES,
            "How the SLM's controller reads a level from a pixel's colour. Choose its manufacturer, or else grey.",
        )
        self.settle_time_box = create_double_spin_box(
            -1, -1, 600_000, "How long the liquid crystal needs, in ms", "ms", 0, "measured"
        )
        self.exposure_box = create_double_spin_box(
            10, 0.001, 1e5, "A starting point, in ms; calibration picks the working one", "ms", 3
        )
        self.gain_box = create_double_spin_box(
            -1, -1, 60, "A GenICam camera's gain, in dB. Calibrate after a change.", "dB", 1, "unchanged"
        )
        self.wavelength_box = create_double_spin_box(1064, 100, 20_000, "The laser's wavelength, in nm", "nm", 1)
        self.max_power_box = create_double_spin_box(
            0, 0, 1000, "Emission is never started or raised beyond this, in W", "W", 3, "not set"
        )
        self.aperture_box = create_spin_box(
            15, 15, 2048, "The side of the square of panel pixels that holds the hologram", "px", "automatic"
        )
        self.grid_box = create_spin_box(8, 2, 32, "The side of the f-matrix", "cells")
        self.roi_size_box = create_spin_box(
            15, 15, 512, "The side of the square of camera pixels that is drawn in", "px", "automatic"
        )
        self.roi_x_box, self.roi_y_box = (
            create_spin_box(
                -1, -1, 20_000, f"The ROI's first {name} on the sensor, in px", special_value_text="automatic"
            )
            for name in ("column", "row")
        )
        self.scale_box = create_double_spin_box(
            0, 0, 1e4, "Micrometres in the sample for one camera pixel", "µm/px", 4, "unknown"
        )
        self.focal_length_box = create_double_spin_box(
            0, 0, 1e5, "From the panel to the sample, in mm: the scale of a bench with no camera", "mm", 2, "unknown"
        )
        self.refractive_index_box = create_double_spin_box(
            1, 1, 5, "The sample's refractive index, for depths in µm", decimals=3
        )
        self.pitch_box = create_double_spin_box(
            0, 0, 1000, "Of the panel, in µm. Only a focal length needs it.", "µm", 2, "unknown"
        )
        groups = (
            create_group_box(
                "SLM",
                create_form(
                    ("Screen", self.slm_combo),
                    ("Encoding", self.profile_combo),
                    ("Settling time", self.settle_time_box),
                ),
                None,
            ),
            create_group_box(
                "Camera",
                create_form(("Device", self.camera_combo), ("Exposure", self.exposure_box), ("Gain", self.gain_box)),
                None,
            ),
            create_group_box(
                "Laser",
                create_form(
                    ("Device", self.laser_combo),
                    ("Wavelength", self.wavelength_box),
                    ("Power limit", self.max_power_box),
                ),
                None,
            ),
            create_group_box(
                "Hologram and ROI",
                create_form(
                    ("Aperture", self.aperture_box),
                    ("f-matrix size", self.grid_box),
                    ("ROI size", self.roi_size_box),
                    ("ROI x, y", create_row(self.roi_x_box, self.roi_y_box)),
                ),
            ),
            create_group_box(
                "Sample, for traps in µm",
                create_form(
                    ("Scale", self.scale_box),
                    ("Focal length", self.focal_length_box),
                    ("SLM pixel pitch", self.pitch_box),
                    ("Refractive index", self.refractive_index_box),
                ),
            ),
        )
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for index, group_box in enumerate(groups):
            layout.addWidget(group_box, *divmod(index, 3))
            layout.setColumnStretch(index % 3, 1)
            group_box.setHidden(devices_only and index >= 3)
        self.camera_combo.currentTextChanged.connect(lambda: self._populate_laser_list(self.laser_combo.driver))
        for device in (self.slm_combo, self.camera_combo, self.laser_combo):
            device.currentTextChanged.connect(self._update_enabled_state)

    def load_settings(self, settings: BenchSettings) -> None:
        """Fill the fields from `settings`."""
        self._loaded_settings, hologram, laser = settings, settings.hologram, settings.laser
        self._populate_device_lists(
            _get_selection(settings.slm), _get_selection(settings.camera), _get_selection(laser)
        )
        self.profile_combo.setCurrentText(str(settings.slm.options.get("profile", "grey")))
        gain_db, roi_xy = settings.camera.options.get("gain_db"), hologram.roi_xy or (-1, -1)
        values: dict[Any, float] = {
            self.settle_time_box: -1 if settings.slm.settle_ms is None else settings.slm.settle_ms,
            self.exposure_box: settings.camera.exposure_ms,
            self.gain_box: gain_db if isinstance(gain_db, int | float) else -1,
            self.wavelength_box: settings.wavelength_nm,
            self.max_power_box: (laser and laser.max_power_w) or 0,
            self.aperture_box: hologram.aperture_px or 0,
            self.grid_box: hologram.grid,
            self.roi_size_box: hologram.roi_px or 0,
            self.roi_x_box: roi_xy[0],
            self.roi_y_box: roi_xy[1],
            self.scale_box: settings.sample.um_per_px or 0,
            self.focal_length_box: settings.sample.focal_length_mm or 0,
            self.refractive_index_box: settings.sample.refractive_index,
            self.pitch_box: settings.slm.pixel_pitch_um or 0,
        }
        for box, value in values.items():
            box.setValue(min(value, box.maximum()))
        self._loaded_values = {box: box.value() for box in values}

    def set_devices(self, devices: DeviceInventory, producer: str | None = None) -> None:
        """Offer `devices`. `producer` is the GenTL producer that found the cameras, if it is not an installed one."""
        self._devices, self._producer = devices, producer
        self._populate_device_lists(self.slm_combo.driver, self.camera_combo.driver, self.laser_combo.driver)

    def get_settings(self) -> BenchSettings:
        """Return the loaded settings with the edits applied. Raises `InputError` for an incomplete form."""
        loaded = self._loaded_settings
        if (self.roi_x_box.value() < 0) != (self.roi_y_box.value() < 0):
            raise InputError("Only one of the ROI's x and y is given. Give both, or leave both automatic.")
        if not (self.slm_combo.driver.name and self.camera_combo.driver.name):
            raise InputError("Choose a screen and a camera from the lists.")
        slm = _replace_driver(loaded.slm, self.slm_combo.driver)
        slm = replace(slm, settle_ms=self._read_box(self.settle_time_box, loaded.slm.settle_ms, optional=True))
        slm = replace(slm, pixel_pitch_um=self._read_box(self.pitch_box, loaded.slm.pixel_pitch_um, optional=True))
        if slm.driver == "screen" and self.profile_combo.currentText() != slm.options.get("profile", "grey"):
            slm = replace(slm, options=slm.options | {"profile": self.profile_combo.currentText()})
        camera = _replace_driver(loaded.camera, self.camera_combo.driver)
        camera = replace(camera, exposure_ms=self._read_box(self.exposure_box, loaded.camera.exposure_ms))
        if self._producer and camera.driver == "genicam":
            camera = replace(camera, options=camera.options | {"producer": self._producer})
        if self.gain_box.isEnabled():
            options = camera.options | {
                "gain_db": self._read_box(self.gain_box, loaded.camera.options.get("gain_db"), True)
            }
            camera = replace(camera, options={key: value for key, value in options.items() if value is not None})
        laser = None
        if self.laser_combo.driver.name != _NO_DRIVER:
            laser = _replace_driver(loaded.laser or LaserSettings(_NO_DRIVER), self.laser_combo.driver)
            laser = replace(laser, max_power_w=self._read_box(self.max_power_box, laser.max_power_w, optional=True))
        roi_xy = (self.roi_x_box.value(), self.roi_y_box.value()) if self.roi_x_box.value() >= 0 else None
        hologram = replace(
            loaded.hologram,
            aperture_px=self._read_box(self.aperture_box, loaded.hologram.aperture_px, optional=True),
            grid=self.grid_box.value(),
            roi_px=self._read_box(self.roi_size_box, loaded.hologram.roi_px, optional=True),
            roi_xy=roi_xy,
        )
        wavelength_nm = self._read_box(self.wavelength_box, loaded.wavelength_nm)
        sample = replace(
            loaded.sample,
            um_per_px=self._read_box(self.scale_box, loaded.sample.um_per_px, optional=True),
            focal_length_mm=self._read_box(self.focal_length_box, loaded.sample.focal_length_mm, optional=True),
            refractive_index=self._read_box(self.refractive_index_box, loaded.sample.refractive_index),
        )
        return replace(
            loaded, wavelength_nm=wavelength_nm, slm=slm, camera=camera, laser=laser, hologram=hologram, sample=sample
        )

    def _read_box(self, box: Any, stored: Any, optional: bool = False) -> Any:
        """Return `stored` for an unedited `box`, since boxes round. An `optional` box at its minimum gives None."""
        if box.value() == self._loaded_values.get(box):
            return stored
        return None if optional and box.value() == box.minimum() else box.value()

    def _populate_device_lists(self, slm: DeviceSelection, camera: DeviceSelection, laser: DeviceSelection) -> None:
        simulated = {"Simulated": DeviceSelection("simulated")}
        screens, cameras = {}, {}
        if devices := self._devices:
            screens = {str(info): DeviceSelection("screen", info.name) for info in devices.screens}
            cameras = {str(info): DeviceSelection("genicam", info.serial) for info in devices.cameras}
        self.slm_combo.set_drivers(simulated | screens, slm)
        self.camera_combo.set_drivers(simulated | cameras | {"No camera": DeviceSelection(NO_CAMERA_DRIVER)}, camera)
        self._populate_laser_list(laser)

    def _populate_laser_list(self, laser: DeviceSelection) -> None:
        """List the lasers. Without a driver, a simulated camera brings a simulated laser."""
        serial_ports = self._devices.serial_ports if self._devices else ()
        ports = {f"IPG on {info}": DeviceSelection("ipg", info.port) for info in serial_ports}
        default_text = "Simulated" if self.camera_combo.driver.name == "simulated" else "None, or operated manually"
        self.laser_combo.set_drivers({default_text: DeviceSelection(_NO_DRIVER), **ports}, laser)

    def _update_enabled_state(self) -> None:
        camera = self._loaded_settings.camera
        self.profile_combo.setEnabled(self.slm_combo.driver.name == "screen")
        self.gain_box.setEnabled(
            self.camera_combo.driver.name == "genicam"
            or (self.camera_combo.driver.name == camera.driver and "gain_db" in camera.options)
        )
        self.max_power_box.setEnabled(self.laser_combo.driver.name != _NO_DRIVER)


def _get_selection(section: Any) -> DeviceSelection:
    if section is None:
        return DeviceSelection(_NO_DRIVER)
    device_id = section.options.get(_DEVICE_ID_OPTIONS.get(section.driver, ""))
    return DeviceSelection(section.driver, None if device_id is None else str(device_id))


def _replace_driver(section: Any, driver: DeviceSelection) -> Any:
    """Select `driver` in `section`. A previous driver's options are dropped, since they would be rejected."""
    if driver == _get_selection(section):
        return section
    name, device_id = driver
    options = section.options if name == section.driver else {}
    return replace(section, driver=name, options=options | ({_DEVICE_ID_OPTIONS[name]: device_id} if device_id else {}))
