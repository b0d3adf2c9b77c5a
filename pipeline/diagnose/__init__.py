"""Findings: why time passed where the ledger says it did. One small rule a cause."""
