name: compiled
convert:
  _target_: torch.compile
  dynamic: false # or the check's small batch would leave the timed graph with dynamic shapes
devices: [cuda, cpu]
