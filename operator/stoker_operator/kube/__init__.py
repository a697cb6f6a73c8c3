"""Runs jobs as pods on a Kubernetes cluster."""
