"""The methods of `Lab.panel`, one module for each kind of job."""
