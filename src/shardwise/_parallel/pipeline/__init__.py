"""Pipelines: a model's modules in stages along one mesh dim. docs/pipelines.md says how the parts fit."""
