name: custom
convert:
  _target_: models.convert
  variant: custom
devices: [cpu, cpu_async]
