"""Shows plans as text and as a web page."""
