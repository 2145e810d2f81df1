"""The names and parameters of the standard beams. It imports no numpy, so the command line's parser can use it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BeamParameter:
    """A parameter's `description`, its type, and whether it is a length, in px or µm."""

    description: str
    value_type: type = float
    is_length: bool = False


@dataclass(frozen=True)
class BeamKind:
    """A standard beam's `description`, and the names of its parameters."""

    description: str
    parameter_names: tuple[str, ...]


BEAM_PARAMETERS = {
    "p": BeamParameter("the radial index", int),
    "l": BeamParameter("the winding number of the phase, from the sensor's +x towards +y", int),
    "m": BeamParameter("the mode index along x", int),
    "n": BeamParameter("the mode index along y", int),
    "waist": BeamParameter("the 1/e² intensity radius of the Gaussian factor", is_length=True),
    "radius": BeamParameter("the radius of a ring, or of the first zero of a Bessel beam's J0", is_length=True),
    "length": BeamParameter("a line's length at half amplitude, or a sheet's 1/e² full length", is_length=True),
    "width": BeamParameter("the 1/e² full width of a ring, a line or a sheet", is_length=True),
    "size": BeamParameter("a flat top's side or diameter, at half amplitude", is_length=True),
    "edge": BeamParameter("the distance over which the amplitude rises from 10% to 90%", is_length=True),
    "phase_rad": BeamParameter("the increase of the phase over a line's length"),
    "angle_deg": BeamParameter("the rotation, from the sensor's +x towards +y"),
}
BEAM_KINDS = {
    "gaussian": BeamKind("Gaussian", ("waist",)),
    "lg": BeamKind("Laguerre–Gauss", ("p", "l", "waist")),
    "hg": BeamKind("Hermite–Gauss", ("m", "n", "waist", "angle_deg")),
    "bessel": BeamKind("Bessel–Gauss", ("l", "radius", "waist")),
    "ring": BeamKind("ring with independent radius and winding", ("l", "radius", "width")),
    "line": BeamKind("line trap with a phase gradient", ("length", "width", "phase_rad", "angle_deg")),
    "sheet": BeamKind("light sheet", ("length", "width", "angle_deg")),
    "square": BeamKind("square flat top", ("size", "edge", "angle_deg")),
    "disc": BeamKind("round flat top", ("size", "edge")),
}
