"""This package holds mixtures of experts: the router, the experts, token dispatch and expert placement."""
