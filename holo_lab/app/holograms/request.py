"""The validated options of a hologram computation, for every method."""

from dataclasses import KW_ONLY, dataclass

from holo_lab.app.holograms.methods import HologramMethod, MethodFamily, list_methods
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi

MAX_CORRECTION_COUNT, MAX_SOLUTION_COUNT = 100, 50
DEFAULT_FIDELITY, DEFAULT_PLANES_FIDELITY = 0.999, 0.998


@dataclass(frozen=True)
class HologramRequest:
    """Constructing it raises `InputError` for an invalid value or combination, before any device is used.

    Attributes:
        method: The method to run.
        feedback: The maximum number of corrections from the camera.
        solutions: The maximum number of different holograms for a target.
        seed: The seed of the method's random initialisation.
        offline: Use no device.
        measure: False shows the hologram without capturing a frame.
        nudge: For `fast` and `free`: only adapt the previous solution, to a target that has moved slightly.
        window: For beam shaping: the target's rectangle on the sensor, in px. None is the ROI.
        brightness: The peak to which a target image is scaled, in counts.
        shape_only: Match a target image's shape, at the highest possible brightness.
        invert: Read a target image as dark on a bright background.
        fidelity: For a complex target: the fidelity to keep while the efficiency is maximised.
    """

    method: HologramMethod
    _: KW_ONLY
    feedback: int = 0
    solutions: int = 1
    seed: int = 0
    offline: bool = False
    measure: bool = True
    nudge: bool = False
    window: Roi | None = None
    brightness: float | None = None
    shape_only: bool = False
    invert: bool = False
    fidelity: float = DEFAULT_FIDELITY

    def __post_init__(self) -> None:
        name, is_beam_shaping = self.method.name, self.method.family is MethodFamily.BEAM_SHAPING
        if not 0 <= self.feedback <= MAX_CORRECTION_COUNT:
            raise InputError(f"feedback is {self.feedback}. Give a feedback of 0 to {MAX_CORRECTION_COUNT}.")
        if not 1 <= self.solutions <= MAX_SOLUTION_COUNT:
            raise InputError(f"solutions is {self.solutions}. Give 1 to {MAX_SOLUTION_COUNT} solutions.")
        if not 0.5 <= self.fidelity < 1:
            raise InputError(f"fidelity is {self.fidelity}. Give a value of at least 0.5 and below 1.")
        if self.seed < 0:
            raise InputError(f"seed is {self.seed}. Give a seed of 0 or more.")
        if self.feedback and not self.uses_camera:
            raise InputError(
                f"feedback is {self.feedback}, but feedback needs the camera: it cannot run offline, or without "
                "measuring. Omit one of the two options."
            )
        if self.feedback and not self.method.supports_feedback:
            raise InputError(f'The baseline "{name}" takes no feedback. Use the method free.')
        if is_beam_shaping and self.solutions != 1:
            raise InputError(f'solutions is {self.solutions}, but the method "{name}" gives one solution. Omit it.')
        if self.window is not None and not is_beam_shaping:
            names = ", ".join(list_methods(MethodFamily.BEAM_SHAPING))
            raise InputError(f'The method "{name}" works in the ROI. Only the methods {names} take a window.')

    def validate_for_field(self) -> None:
        """Raise `InputError` if an option does not apply to a complex target."""
        if self.method.name != "free":
            raise InputError(f'The method "{self.method.name}" cannot make a complex target. Use auto or free.')
        if self.brightness is not None or self.invert:
            raise InputError("brightness and invert do not apply to a complex target, whose scale is free. Omit them.")

    @property
    def uses_camera(self) -> bool:
        """Whether the hologram is to be measured."""
        return self.measure and not self.offline

    @property
    def hologram_count(self) -> int:
        """The maximum number of holograms for a target, alternatives included."""
        return self.method.hologram_count or self.solutions
