"""The job kinds, and what the operator, the agent and the worker say to each other."""
