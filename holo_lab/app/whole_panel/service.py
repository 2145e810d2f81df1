"""`Lab.panel`: the jobs that use every pixel of the panel."""

from holo_lab.app.whole_panel.jobs.calibration import PanelCalibrationJobs
from holo_lab.app.whole_panel.jobs.depth import DepthJobs
from holo_lab.app.whole_panel.jobs.patterns import PatternJobs
from holo_lab.app.whole_panel.jobs.rearrangement import RearrangementJobs
from holo_lab.app.whole_panel.jobs.shaping import BeamShapingJobs


class WholePanelService(PanelCalibrationJobs, RearrangementJobs, DepthJobs, BeamShapingJobs, PatternJobs):
    """Whole-panel calibration, spot arrays, moving and rearranging traps, shapes, fields and alignment patterns."""
