"""Tests this node's arithmetic, memory and links, and measures it for the planner."""
