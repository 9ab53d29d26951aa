"""Starting, watching and stopping ranks. Nothing here holds a device."""
