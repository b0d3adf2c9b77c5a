name: naive
convert:
  _target_: models.convert
  variant: naive
devices: [cpu, cpu_async]
