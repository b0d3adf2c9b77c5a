"""The one harness, and the jobs that its workers run. Nothing here imports Hydra, DVC or MLflow."""
