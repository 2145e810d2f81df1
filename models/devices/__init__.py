"""Models of the camera and of the SLM, which both twins use."""
