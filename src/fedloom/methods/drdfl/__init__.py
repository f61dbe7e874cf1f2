"""DRDFL (arXiv 2504.19103): personal and shared knowledge on a ring, with no server."""

from fedloom.methods.drdfl.method import DRDFL as DRDFL
