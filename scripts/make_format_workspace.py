"""Make tests/workspaces/format-N: one of everything that this version stores, on a tiny simulated bench."""

import json
import shutil
from pathlib import Path

import numpy as np

from holo_lab import Lab
from holo_lab.app.ptychography.options import NetworkTrainingSettings
from holo_lab.app.workspace.designs import Design, save_design
from holo_lab.core.logs import LOG_FILE
from holo_lab.core.storage import FORMAT_VERSION, load_record, save_record
from holo_lab.models.gladrow2019.training_loop import TrainingCheckpoint
from tests.support.benches import TINY_BENCH_TOML
from tests.support.workspace_checksums import compute_checksums

root = Path(__file__).parents[1] / "tests" / "workspaces" / f"format-{FORMAT_VERSION}"
root.mkdir(parents=True)  # a version's workspace is never regenerated
(root / "bench.toml").write_text(TINY_BENCH_TOML)
with Lab(root) as lab:
    lab.calibrate(whole_panel=True)
    lab.acquire("pairs", 8)
    lab.train("cvae", epochs=1)
    lab.train("fast", steps=20)
    lab.spots(lab.calibration.geometry.readout.roi.centre_xy + np.array([[-6, 0], [6, 3]]), root / "results" / "spots")
    lab.idle()
    lab.fp.acquire("scan", steps=3)
    lab.fp.train("ptychnet", "scan", training=NetworkTrainingSettings(steps=5, width=4))
    lab.panel.save_array("pair", root / "results" / "spots")
    checkpoint_path = Path("models", "unfinished", "cgan-000000000000", "0001")
    save_record(root / checkpoint_path, load_record(TrainingCheckpoint, root.with_name("format-1") / checkpoint_path))
    save_design(root / "design.holodesign", Design.create_example(28))
    for transient_directory in ("calibrations/unfinished", "last-calibration"):
        shutil.rmtree(root / transient_directory, ignore_errors=True)
    (root / "contents.json").write_text(json.dumps(compute_checksums(lab), indent=1))
(root / LOG_FILE).unlink(missing_ok=True)
