"""The families of benches that the twin is measured on, as bench.toml files."""

_SIMULATED_TEMPLATE = """
{top}
[slm]
driver = "simulated"
{slm}
[camera]
driver = "simulated"
[camera.options]
seed = {seed}
{options}
"""
_OTHER_OPTIONS = """
panel_shape = [1080, 1920]
sensor_bits = 12
focal_length_mm = 150
camera_pixel_um = 5.2
rotation_deg = 87
[hologram]
aperture_px = 256
grid = 16
"""
_SLMSUITE_TEMPLATE = """
wavelength_nm = 780
[slm]
driver = "benchmarks.slmsuite_bench:SeededSlm"
settle_ms = 0
options = {{ seed = {seed} }}
[camera]
driver = "benchmarks.slmsuite_bench:SeededCamera"
options = {{ seed = {seed} }}
[hologram]
aperture_px = 128
"""
FAMILIES = ("paper", "other", "harsh", "slmsuite")


def format_bench_file(family: str, seed: int) -> str:
    """Return the bench.toml text of the bench of `family` with `seed`."""
    if family == "slmsuite":
        return _SLMSUITE_TEMPLATE.format(seed=seed)
    if family == "other":
        return _SIMULATED_TEMPLATE.format(
            top="wavelength_nm = 780", slm="pixel_pitch_um = 8", seed=seed, options=_OTHER_OPTIONS
        )
    return _SIMULATED_TEMPLATE.format(top="", slm="", seed=seed, options=f"harsh = {str(family == 'harsh').lower()}")
