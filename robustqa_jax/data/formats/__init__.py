"""Parsers and writers of data files.

A container (JSON, CSV, xlsx, Arrow) yields records, a record format (SQuAD, MRQA, a flat row, an
annotation tool's export) yields raw questions, and `readers` converts those to examples.
"""
