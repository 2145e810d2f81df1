"""What all calibrations share: spot detection, auto-exposure, registration, drift tracking and the frame cache."""
