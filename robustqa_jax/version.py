"""The release version, which the package metadata also reads."""

__version__ = "0.5.0"
