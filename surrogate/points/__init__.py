"""Forecast the speed of a kernel's parameter points from those already measured, and choose the next to measure."""
