"""What runs beside a step without changing its result."""
