"""Devices, host coordination and terminal output."""
