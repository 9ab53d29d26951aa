"""Mixtures of experts: the router, the experts, token dispatch and expert placement."""
