"""Searches for the fastest layouts that fit."""
