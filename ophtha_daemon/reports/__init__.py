"""Findings as DICOM objects: structured report, key objects and PDF."""
