"""A checkpoint's files and values. docs/format.md describes them byte by byte."""
