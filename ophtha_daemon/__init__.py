"""Ophtha: glaucoma grading and fungal keratitis detection beside a PACS."""

__version__ = "0.2.0"
