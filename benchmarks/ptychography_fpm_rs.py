"""fpm-rs on one problem. It needs Python 3.12, so `benchmarks.ptychography` runs this file in another interpreter."""

import json
import sys
import time

import fpm_rs as fpm
import numpy as np

inputs, output_path, options = np.load(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
frames, pixel_m = inputs["frames"].astype(float), float(inputs["pixel_m"])
optics = fpm.Optics(float(inputs["wavelength_m"]), float(inputs["na"]), magnification=1.0, camera_pixel_size=pixel_m)
waves = fpm.KVectorList(np.ascontiguousarray(2 * np.pi * inputs["centres"][:, ::-1] / pixel_m))
model = fpm.compile_model(optics, fpm.Illumination(waves), frames.shape[1:], (int(inputs["side"]),) * 2)
problem = fpm.ReconstructionProblem(frames, model)
start_s = time.process_time()
result = fpm.Epry(**options).run(problem)
np.savez(output_path, seconds=time.process_time() - start_s, sample=result.object, pupil=result.recovered_pupil)
