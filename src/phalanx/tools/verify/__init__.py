"""Shows that a parallel layout computes what one device would.

`check` drives it. `placements` reasons about the job at full scale. `sizing` and `twin` shrink it to fit this machine,
`worker` trains it on one device and on the layout, `compare` finds what differs, and `diagnose` names the axis. Only
`worker` imports PyTorch.
"""
