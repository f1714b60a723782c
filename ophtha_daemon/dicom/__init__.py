"""The one DICOM reader: identity, image kind and pixels."""
