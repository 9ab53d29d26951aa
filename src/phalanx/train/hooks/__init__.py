"""This package holds what runs beside a step without changing its result."""
