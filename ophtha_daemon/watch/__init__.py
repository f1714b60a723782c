"""Intake from watched directories: scanning, patient lookup, wrapping as DICOM, and held files."""
