"""Fungal keratitis in confocal microscopy: frames, then windows of neighbours, then the whole exam."""
