"""Fourier ptychography's application layer: files, jobs, and aperture scans on the bench."""
