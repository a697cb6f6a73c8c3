"""A real cluster for end-to-end tests and benchmarks. CONTRIBUTING.md has its settings."""
