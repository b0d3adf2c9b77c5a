"""Recorded traces: one model that every source feeds, and the ledger drawn from it. No torch here."""
