"""Rank grids, collectives, and the three mechanisms on top of them: GTP, MFSDP and the expert combine."""
