"""Preparation and quality checks for photographs, OCT volumes and confocal frames."""
